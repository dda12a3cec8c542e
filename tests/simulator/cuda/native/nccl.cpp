// NCCL over files. Each message is one, and a collective is a message to every rank.
#include <nccl.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <utility>

#include "card.h"

struct ncclComm {
  std::string name;
  int size, rank, splits = 0;
  std::map<int, long> sent, expected;  // messages so far, by peer
};

namespace {
constexpr auto PATIENCE = std::chrono::minutes(30);  // a peer may be compiling
// What a rank does with the bytes of each peer in turn, laid end to end.
using Deliver = std::function<bool(const std::vector<char>&)>;

// The label makes ranks that disagree on the order of their calls fail, where cards would hang.
struct Exchange {
  ncclComm_t comm;
  char label;
  std::vector<int> targets, sources;
  const void* from;
  size_t step, bytes;  // target r gets the `bytes` at from + r * step
  Deliver deliver;
  std::vector<std::string> awaited = {};

  std::string path_of(int source, int target, long number) const {
    static const std::string folder = std::filesystem::temp_directory_path();
    return folder + "/simcard-" + comm->name + '-' + std::to_string(source) + '-' +
           std::to_string(target) + '-' + std::to_string(number);
  }

  size_t carried() const { return is_skipped(bytes) ? 0 : bytes; }

  // It never waits. Its place in the order of messages is taken here, for `receive` too.
  bool send() {
    awaited.clear();
    for (int source : sources)
      awaited.push_back(path_of(source, comm->rank, comm->expected[source]++));
    for (int target : targets) {
      std::string path = path_of(comm->rank, target, comm->sent[target]++), draft = path + ".part";
      const char* data = static_cast<const char*>(from) + target * step;
      std::ofstream(draft, std::ios::binary).put(label).write(data, carried());
      if (rename(draft.c_str(), path.c_str())) return false;
    }
    return true;
  }

  bool receive() {
    std::vector<char> parts(carried() * sources.size());
    for (size_t n = 0; n < sources.size(); n++) {
      auto deadline = std::chrono::steady_clock::now() + PATIENCE;
      for (long polls = 0; access(awaited[n].c_str(), R_OK); usleep(++polls < 200 ? 200 : 5000))
        if (std::chrono::steady_clock::now() > deadline) return failed("a rank never came to NCCL");
      std::ifstream file(awaited[n], std::ios::binary);
      bool agrees = std::filesystem::file_size(awaited[n]) == carried() + 1 && file.get() == label;
      unlink(awaited[n].c_str());
      if (!agrees) return failed("the ranks made different NCCL calls");
      if (!is_lost(sources[n])) file.read(parts.data() + n * carried(), carried());
    }
    return parts.empty() || deliver(parts);
  }

  // Broken peer traffic delivers zeros. Setting up goes through sockets, and still works.
  bool is_lost(int source) const {
    return setting_is("SIMCARD_BROKEN", "peers") && setting("NCCL_P2P_DISABLE", 0) != 1 &&
           source != comm->rank && label != 'i';
  }

  static bool failed(const char* why) { return fail(cudaErrorLaunchFailure, why), false; }
};

thread_local int group_depth;
thread_local std::vector<std::pair<cudaStream_t, Work>> grouped_receives;

ncclResult_t launch(cudaStream_t stream, Exchange described) {
  auto exchange = std::make_shared<Exchange>(std::move(described));
  ncclGroupStart();
  bool is_sent = !enqueue_promptly(stream, [=] { return exchange->send(); });
  grouped_receives.emplace_back(stream, [=] { return exchange->receive(); });
  ncclResult_t result = ncclGroupEnd();
  return is_sent ? result : ncclUnhandledCudaError;
}

std::vector<int> everyone(ncclComm_t comm) {
  std::vector<int> ranks(comm->size);
  for (int rank = 0; rank < comm->size; rank++) ranks[rank] = rank;
  return ranks;
}

Exchange among_all(ncclComm_t comm, char label, const void* from, size_t step, size_t bytes,
                   Deliver deliver) {
  return {comm, label, everyone(comm), everyone(comm), from, step, bytes, deliver};
}

Deliver copy_to(void* to) {
  return
      [=](const std::vector<char>& parts) { return memcpy(to, parts.data(), parts.size()), true; };
}

template <class T> std::vector<T> gather_now(ncclComm_t comm, T own) {
  std::vector<T> all(comm->size);
  Exchange exchange = among_all(comm, 'i', &own, 0, sizeof own, copy_to(all.data()));
  return exchange.send() && exchange.receive() ? all : std::vector<T>();
}

size_t width_of(ncclDataType_t type) {
  constexpr size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}

struct Bf16 {
  uint16_t bits;
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
  Bf16(float value) {
    uint32_t wide = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
};

template <class T> Deliver fold_as(void* to, size_t count, ncclRedOp_t op) {
  return [=](const std::vector<char>& parts) {
    const T* values = reinterpret_cast<const T*>(parts.data());
    for (size_t i = 0; i < count; i++) {
      T total = values[i];
      for (size_t at = i + count; at < parts.size() / sizeof(T); at += count) {
        T next = values[at];
        total = op == ncclSum ? T(total + next) : (op == ncclMax) == (next > total) ? next : total;
      }
      static_cast<T*>(to)[i] = total;
    }
    return op == ncclSum || op == ncclMax || op == ncclMin;
  };
}

Deliver fold_to(void* to, size_t count, ncclDataType_t type, ncclRedOp_t op) {
  switch (type) {
    case ncclBfloat16: return fold_as<Bf16>(to, count, op);
    case ncclFloat32: return fold_as<float>(to, count, op);
    case ncclFloat64: return fold_as<double>(to, count, op);
    case ncclInt32: return fold_as<int32_t>(to, count, op);
    case ncclInt64: return fold_as<int64_t>(to, count, op);
    case ncclUint8: return fold_as<uint8_t>(to, count, op);
    default: return [](auto&) { return Exchange::failed("NCCL has no stand-in for this type"); };
  }
}

std::string nccl_settings() {
  std::set<std::string> sorted;
  for (char** each = environ; *each; each++)
    if (std::string(*each).starts_with("NCCL_")) sorted.insert(*each);
  std::string all;
  for (const std::string& each : sorted) all += each + ' ';
  return all;
}
}  // namespace

ncclResult_t ncclGetVersion(int* out) { return *out = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "the simulated NCCL failed"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* out) {
  *out = {};
  snprintf(out->internal, sizeof out->internal, "%x%x", getpid(), std::random_device()());
  return ncclSuccess;
}
// Like the real one, it waits for every rank.
ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  simcard_note("nccl", nccl_settings().c_str());
  *out = new ncclComm{id.internal, size, rank};
  std::vector<int> cards = gather_now(*out, visible_cards().at(current_device()));
  if (int(std::set(cards.begin(), cards.end()).size()) == size) return ncclSuccess;
  fail(cudaSuccess, "NCCL: two ranks are on one card");
  return ncclInvalidUsage;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(out, size, id, rank);
}
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  auto all = gather_now(comm, std::array{color, key});
  if (all.empty()) return ncclInvalidUsage;
  std::string name =
      comm->name + '.' + std::to_string(comm->splits++) + '.' + std::to_string(color);
  *out = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{name, 0, 0};
  for (int rank = 0; *out && rank < comm->size; rank++)
    if (all[rank][0] == color) {
      ++(*out)->size;
      (*out)->rank += std::pair(all[rank][1], rank) < std::pair(key, comm->rank);
    }
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* out) {
  return *out = comm->size, ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* out) {
  return *out = comm->rank, ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* out) { return *out = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }

// A send never waits, so a group only has to put its receives last.
ncclResult_t ncclGroupStart() { return ++group_depth, ncclSuccess; }
ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto& [stream, work] : std::exchange(grouped_receives, {}))
    if (enqueue(stream, work)) return ncclUnhandledCudaError;
  return ncclSuccess;
}
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t on) {
  return launch(on, {comm, 'm', {peer}, {}, from, 0, count * width_of(type), nullptr});
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t on) {
  return launch(on, {comm, 'm', {}, {peer}, nullptr, 0, count * width_of(type), copy_to(to)});
}
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t on) {
  return launch(
      on, among_all(comm, 'r', from, 0, count * width_of(type), fold_to(to, count, type, op)));
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t on) {
  return launch(on, among_all(comm, 'g', from, 0, count * width_of(type), copy_to(to)));
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t on) {
  size_t bytes = count * width_of(type);
  return launch(on, among_all(comm, 'a', from, bytes, bytes, copy_to(to)));
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t on) {
  std::vector<int> targets = comm->rank == root ? everyone(comm) : std::vector<int>();
  return launch(on, {comm, 'b', targets, {root}, from, 0, count * width_of(type), copy_to(to)});
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t on) {
  return ncclBroadcast(data, data, count, type, root, comm, on);
}
