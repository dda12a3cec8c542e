// The calls of NVML that describe cards. Each is idle, on PCIe, and has no NVLink.
#include <cstdio>
#include <cstring>

#include "card.h"

namespace {
constexpr int INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3;
constexpr int P2P_OK = 0, P2P_NOT_SUPPORTED = 5, P2P_OVER_NVLINK = 2, TOPOLOGY_NODE = 40;
constexpr size_t IDLE_BYTES = 2 << 20;  // in use with no process, as nvidia-smi shows it
struct Memory {
  unsigned long long total, free, used;
};
struct MemoryV2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};
struct Pci {
  char short_name[16];
  unsigned domain, bus, device, id, subsystem;
  char name[32];
};
int card_of(long handle) { return handle - 1; }
}  // namespace

extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int) { return "Not Supported"; }
int nvmlSystemGetDriverVersion(char* out, unsigned size) {
  return snprintf(out, size, "580.95.05"), 0;
}
int nvmlSystemGetCudaDriverVersion_v2(int* out) { return *out = CUDA_VERSION_NUMBER, 0; }
int nvmlDeviceGetCount_v2(unsigned* out) { return *out = installed_cards(), 0; }
int nvmlDeviceGetHandleByIndex_v2(int card, long* out) {
  *out = card + 1;
  return card < installed_cards() ? 0 : INVALID_ARGUMENT;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* name, long* out) {
  return nvmlDeviceGetHandleByIndex_v2(strtol(strchr(name, ':') + 1, nullptr, 16) - bus_of(0), out);
}
int nvmlDeviceGetHandleByUUID(const char* uuid, long* out) {
  return nvmlDeviceGetHandleByIndex_v2(uuid[strlen(uuid) - 1] - '0', out);
}
int nvmlDeviceGetIndex(long handle, unsigned* out) { return *out = card_of(handle), 0; }
int nvmlDeviceGetName(long, char* out, unsigned size) { return snprintf(out, size, "%s", NAME), 0; }
int nvmlDeviceGetUUID(long handle, char* out, unsigned size) {
  snprintf(out, size, "%s", uuid_of(card_of(handle)).c_str());
  return 0;
}
int nvmlDeviceGetCudaComputeCapability(long, int* major, int* minor) {
  *major = MAJOR;
  *minor = MINOR;
  return 0;
}
// Version 1 counts what the driver keeps as used.
int nvmlDeviceGetMemoryInfo(long, Memory* out) {
  *out = {INSTALLED_BYTES, CARD_BYTES - IDLE_BYTES, DRIVER_BYTES + IDLE_BYTES};
  return 0;
}
int nvmlDeviceGetMemoryInfo_v2(long, MemoryV2* out) {
  *out = {out->version, INSTALLED_BYTES, DRIVER_BYTES, CARD_BYTES - IDLE_BYTES, IDLE_BYTES};
  return 0;
}
int nvmlDeviceGetPciInfo_v3(long handle, Pci* out) {
  *out = {{}, 0, unsigned(bus_of(card_of(handle))), 0, 0x2bb110de};
  snprintf(out->short_name, sizeof out->short_name, "0000:%02X:00.0", out->bus);
  snprintf(out->name, sizeof out->name, "00000000:%02X:00.0", out->bus);
  return 0;
}
int nvmlDeviceGetP2PStatus(long, long, int capability, int* out) {
  return *out = capability == P2P_OVER_NVLINK ? P2P_NOT_SUPPORTED : P2P_OK, 0;
}
int nvmlDeviceGetTopologyCommonAncestor(long, long, int* out) { return *out = TOPOLOGY_NODE, 0; }
int nvmlDeviceGetComputeRunningProcesses(long, unsigned* count, void*) { return *count = 0, 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(long, unsigned* count, void*) { return *count = 0, 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV() { return NOT_SUPPORTED; }
int nvmlSystemGetConfComputeSettings() { return 0; }  // all off
}
