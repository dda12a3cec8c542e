// What the stand-ins for the runtime, the driver, NVML and NCCL share.
#pragma once
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

constexpr const char* NAME = "NVIDIA RTX PRO 6000 (simulated)";
constexpr int MAJOR = 12, MINOR = 0, MULTIPROCESSORS = 188, CUDA_VERSION_NUMBER = 13000;
constexpr int SHARED_BYTES = 101376;  // the most that one block may ask for
constexpr size_t INSTALLED_BYTES = 97887ul << 20, DRIVER_BYTES = 638ul << 20;
constexpr size_t CARD_BYTES = INSTALLED_BYTES - DRIVER_BYTES;

// The variables are described in docs/simulator.md.
inline long setting(const char* name, long usual) {
  const char* text = getenv(name);
  return text && *text ? atol(text) : usual;
}
inline bool setting_is(const char* name, const std::string& value) {
  const char* text = getenv(name);
  return text && text == value;
}
inline int installed_cards() { return setting("SIMCARD_COUNT", 1); }
inline bool is_hollow() { return setting_is("SIMCARD_KERNELS", "hollow"); }
inline bool is_skipped(size_t bytes) { return bytes > (1 << 20) && is_hollow(); }

inline std::string uuid_of(int card) {
  return "GPU-51515151-5151-5151-5151-51515151510" + std::to_string(card);
}
inline int bus_of(int card) { return 0xe1 + card; }

std::vector<int> visible_cards();
int current_device();
int attribute_of(int attribute, int device);
bool is_device_memory(const void* pointer);
bool has_context(int device);
void open_context();  // on the current device, as most of the runtime's calls do

// Returns false if it failed. It runs at once, when its stream is awaited, or at each replay.
using Work = std::function<bool()>;
cudaError_t enqueue(cudaStream_t stream, Work work);
// For work that another process waits for, and which therefore cannot be left for later.
cudaError_t enqueue_promptly(cudaStream_t stream, Work work);
cudaError_t await_device();
cudaError_t refuse_during_capture(const char* call);
cudaError_t fail(cudaError_t error, const char* why);

// Adds a line to the file that SIMCARD_JOURNAL names.
extern "C" void simcard_note(const char* event, const char* detail);
