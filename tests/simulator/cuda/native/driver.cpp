// The few calls of libcuda that describe cards. The others answer "not supported".
#include <dlfcn.h>

#include "card.h"

namespace {
constexpr int NO_DEVICE = 100;
int unsupported() { return 801; }
}  // namespace

extern "C" {
int cuInit(unsigned) { return visible_cards().empty() ? NO_DEVICE : 0; }
int cuDriverGetVersion(int* out) { return *out = CUDA_VERSION_NUMBER, 0; }
int cuDeviceGetCount(int* out) { return *out = visible_cards().size(), 0; }
int cuDeviceGet(int* out, int device) { return *out = device, 0; }
int cuDeviceGetAttribute(int* out, int attribute, int device) {
  return *out = attribute_of(attribute, device), 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context(device);
  return 0;
}
int cuDevicePrimaryCtxRetain(long* out, int device) { return *out = device + 1, 0; }
int cuCtxGetCurrent(long* out) { return *out = current_device() + 1, 0; }
int cuCtxGetDevice(int* out) { return *out = current_device(), 0; }
int cuCtxSetCurrent(long) { return 0; }
int cuGetErrorString(int, const char** out) {
  return *out = "the simulated card has no such call", 0;
}
int cuGetErrorName(int, const char** out) { return *out = "CUDA_ERROR_NOT_SUPPORTED", 0; }
int cuGetProcAddress_v2(const char* name, void** out, int, unsigned long, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  if (!(*out = dlsym(self, name))) *out = reinterpret_cast<void*>(unsupported);
  if (status) *status = 0;
  return 0;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return cudaError_t(cuGetProcAddress_v2(name, out, 0, 0, reinterpret_cast<int*>(status)));
}
// Without these the real runtime would ask the driver for its words.
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default:
      static thread_local std::string text;
      return (text = "CUDA error " + std::to_string(error)).c_str();
  }
}
}
