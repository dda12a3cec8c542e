// The CUDA runtime's devices, memory and errors. A card's memory is lazily mapped host memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "card.h"

namespace {
constexpr int PINNED = -1;
constexpr size_t MOST_POISONED_BYTES = 32 << 20;  // a KV pool must stay unmapped
constexpr uint16_t POISON = 0x7FFF;  // NaN in bf16, fp16 and fp32, and far out of range as an index
constexpr size_t CONTEXT_BYTES = 550 << 20;  // about what a context takes on a card
struct Region {
  size_t size;
  int device;
};
auto& regions = *new std::map<const char*, Region>;
std::mutex guard;
size_t used[16];
pid_t context_owners[16];  // a forked process has none of its parent's
thread_local int device_now;
thread_local cudaError_t last_error;

const Region* region_of(const void* pointer) {
  std::lock_guard lock(guard);
  auto after = regions.upper_bound(static_cast<const char*>(pointer));
  if (after == regions.begin()) return nullptr;
  auto& [start, region] = *--after;
  return pointer < start + region.size ? &region : nullptr;
}

cudaError_t allocate(void** out, size_t size, int device) {
  if (auto error = refuse_during_capture("an allocation during a capture")) return error;
  open_context();
  if (device != PINNED && CONTEXT_BYTES + used[device] + size > CARD_BYTES)
    return fail(cudaErrorMemoryAllocation, "cudaMalloc is out of memory");
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *out = size ? mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0) : nullptr;
  if (*out == MAP_FAILED) return fail(cudaErrorMemoryAllocation, nullptr);
  madvise(*out, size, MADV_NOHUGEPAGE);
  if (size <= MOST_POISONED_BYTES && device != PINNED && !is_hollow())
    std::fill_n(static_cast<uint16_t*>(*out), size / 2, POISON);
  std::lock_guard lock(guard);
  regions[static_cast<char*>(*out)] = {size, device};
  if (device != PINNED) used[device] += size;
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  open_context();
  if (!pointer) return cudaSuccess;
  if (auto error = refuse_during_capture("cudaFree during a capture")) return error;
  await_device();
  std::lock_guard lock(guard);
  auto found = regions.find(static_cast<char*>(pointer));
  if (found == regions.end()) return fail(cudaErrorInvalidValue, "a free of unknown memory");
  auto [size, device] = found->second;
  // The addresses are never used again, so that a stale pointer faults.
  mmap(pointer, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  if (device != PINNED) used[device] -= size;
  regions.erase(found);
  return cudaSuccess;
}

cudaError_t no_machine_code() {
  return fail(cudaErrorNoKernelImageForDevice,
              "a compiled kernel was launched, and it has no stand-in");
}
}  // namespace

cudaError_t fail(cudaError_t error, const char* why) {
  if (why) fprintf(stderr, "simcard: %s\n", why);
  return last_error = error;
}

std::vector<int> visible_cards() {
  std::vector<int> cards;
  const char* choice = getenv("CUDA_VISIBLE_DEVICES");
  std::stringstream words(choice ? choice : "0,1,2,3,4,5,6,7");
  for (std::string word; std::getline(words, word, ',');) {
    int card = 0;
    while (card < installed_cards() && word != std::to_string(card) && word != uuid_of(card))
      card++;
    if (card == installed_cards()) break;
    cards.push_back(card);
  }
  return cards;
}

int current_device() { return device_now; }

bool has_context(int device) { return context_owners[device] == getpid(); }

void open_context() {
  if (has_context(device_now)) return;
  context_owners[device_now] = getpid();
  simcard_note("context", std::to_string(visible_cards().at(device_now)).c_str());
}

bool is_device_memory(const void* pointer) {
  const Region* region = region_of(pointer);
  return region && region->device != PINNED;
}

// The runtime and the driver number their attributes alike.
int attribute_of(int attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return MAJOR;
    case cudaDevAttrComputeCapabilityMinor: return MINOR;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_BYTES + 1024;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrClockRate: return 2617000;
    case cudaDevAttrMemoryClockRate: return 14001000;
    case cudaDevAttrGlobalMemoryBusWidth: return 512;
    case cudaDevAttrL2CacheSize: return 128 << 20;
    case cudaDevAttrPciBusId: return bus_of(visible_cards().at(device));
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanUseHostPointerForRegisteredMem: return 1;
    default: return 0;
  }
}

extern "C" {
// For Python: can a kernel on this device read that address?
int simcard_reaches(const void* pointer) {
  const Region* region = region_of(pointer);
  return region && (region->device == PINNED || region->device == device_now);
}

// For Python: zeros that take no memory.
void simcard_zero(char* start, size_t size) {
  size_t page = getpagesize(), head = -uintptr_t(start) % page, whole = (size - head) / page * page;
  memset(start, 0, head);
  madvise(start + head, whole, MADV_DONTNEED);
  memset(start + head + whole, 0, size - head - whole);
}

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* out) { return *out = CUDA_VERSION_NUMBER, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* out) { return *out = CUDA_VERSION_NUMBER, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* out) {
  return (*out = visible_cards().size()) ? cudaSuccess : fail(cudaErrorNoDevice, nullptr);
}
cudaError_t cudaGetDevice(int* out) { return *out = device_now, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= int(visible_cards().size()))
    return fail(cudaErrorInvalidDevice, nullptr);
  device_now = device;
  open_context();
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int device) {
  return *out = attribute_of(attribute, device), cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  if (device >= int(visible_cards().size())) return fail(cudaErrorInvalidDevice, nullptr);
  int card = visible_cards()[device];
  *out = {};
  strcpy(out->name, NAME);
  memset(out->uuid.bytes, 0x51, 15);
  out->uuid.bytes[15] = card;
  out->totalGlobalMem = CARD_BYTES;
  out->major = MAJOR, out->minor = MINOR, out->multiProcessorCount = MULTIPROCESSORS;
  out->warpSize = 32, out->maxThreadsPerBlock = 1024, out->maxThreadsPerMultiProcessor = 1536;
  out->regsPerBlock = out->regsPerMultiprocessor = 65536, out->maxBlocksPerMultiProcessor = 24;
  out->sharedMemPerBlock = 48 << 10, out->sharedMemPerBlockOptin = SHARED_BYTES;
  out->sharedMemPerMultiprocessor = SHARED_BYTES + 1024;
  out->maxGridSize[0] = 0x7fffffff, out->maxGridSize[1] = out->maxGridSize[2] = 65535;
  out->l2CacheSize = 128 << 20, out->memoryBusWidth = 512, out->unifiedAddressing = 1;
  out->pciBusID = bus_of(card);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* out, int size, int device) {
  return snprintf(out, size, "0000:%02x:00.0", bus_of(visible_cards().at(device))), cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* out, int, int) { return *out = 1, cudaSuccess; }
// The handles lead nowhere: only compiled kernels would follow them, and those are stood in for.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* out, void*) { return *out = {}, cudaSuccess; }
cudaError_t cudaIpcOpenMemHandle(void** out, cudaIpcMemHandle_t, unsigned) {
  simcard_note("peer memory", "");
  *out = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return cudaSuccess;
}
cudaError_t cudaIpcCloseMemHandle(void* pointer) { return munmap(pointer, 1), cudaSuccess; }
cudaError_t cudaDeviceReset() { return await_device(); }

cudaError_t cudaMalloc(void** out, size_t size) { return allocate(out, size, device_now); }
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) { return allocate(out, size, PINNED); }
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  open_context();
  *total = CARD_BYTES;
  *free = CARD_BYTES - CONTEXT_BYTES - used[device_now];
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  if (!size) return fail(cudaErrorInvalidValue, nullptr);
  if (region_of(pointer)) return fail(cudaErrorHostMemoryAlreadyRegistered, nullptr);
  if (setting_is("SIMCARD_BROKEN", "pinning")) return fail(cudaErrorMemoryAllocation, nullptr);
  open_context();
  std::lock_guard lock(guard);
  return regions[static_cast<char*>(pointer)] = {size, PINNED}, cudaSuccess;
}
cudaError_t cudaHostUnregister(void* pointer) {
  std::lock_guard lock(guard);
  return regions.erase(static_cast<char*>(pointer))
             ? cudaSuccess
             : fail(cudaErrorHostMemoryNotRegistered, nullptr);
}
cudaError_t cudaHostGetDevicePointer(void** out, void* pointer, unsigned) {
  return region_of(pointer) ? *out = pointer, cudaSuccess : fail(cudaErrorInvalidValue, nullptr);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  *out = {};
  if (const Region* region = region_of(pointer)) {
    out->type = region->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    out->device = std::max(region->device, 0);
    out->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t on) {
  if (is_skipped(size) && is_device_memory(to)) return cudaSuccess;
  cudaStreamCaptureStatus capturing;
  cudaStreamIsCapturing(on, &capturing);
  if (!capturing && !region_of(from)) {  // pageable memory is read before the call returns
    std::string staged(static_cast<const char*>(from), size);
    return enqueue(on, [to, staged] { return memcpy(to, staged.data(), staged.size()), true; });
  }
  cudaError_t error = enqueue(on, [=] { return memmove(to, from, size), true; });
  return error || region_of(to) ? error : cudaStreamSynchronize(on);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  if (auto error = refuse_during_capture("cudaMemcpy during a capture")) return error;
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t on) {
  return enqueue(on, [=] { return memset(to, value, size), true; });
}
cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return no_machine_code();
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return no_machine_code();
}
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return no_machine_code();
}
cudaError_t __cudaGetKernel(void** out, const void*) { return *out = nullptr, cudaSuccess; }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { return cudaSuccess; }
}
