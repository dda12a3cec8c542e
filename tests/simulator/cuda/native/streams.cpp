// Streams, events and graphs, with CUDA's rules for what a capture forbids.
#include <atomic>
#include <cstdio>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "card.h"

// Weak, since the library is also preloaded into programs other than Python.
extern "C" {
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] void* PyGILState_GetThisThreadState();
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void*);
}

namespace {
struct Stream;
using Clock = std::map<Stream*, size_t>;  // how much of each stream's captured work is behind us
struct Graph {
  std::vector<Work> nodes;
  Stream* origin;
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::map<Stream*, Clock> clocks;
  std::vector<cudaEvent_t> external;  // recorded by each replay, here only at its end
  bool is_open = true, is_broken = false, is_prompt = false;
};
using SharedGraph = std::shared_ptr<Graph>;
struct Stream {
  int priority = 0;
  SharedGraph capture;
  std::deque<Work> waiting;
  size_t given = 0, done = 0;
};
struct Event {
  Stream* stream = nullptr;
  size_t place = 0;
  SharedGraph capture;
  Clock clock;
  bool was_polled = false;
};

// Never destroyed: torch still calls in while the process exits.
auto& state = *new std::recursive_mutex;
auto& running = *new std::recursive_mutex;
auto& streams = *new std::vector<Stream*>;
std::atomic<int> open_captures, global_captures;
std::atomic<bool> has_failed;
std::atomic<long> fences;  // counts what no launch can overlap: copies, waits and the like
thread_local int own_captures, depth;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
using Lock = std::lock_guard<std::recursive_mutex>;

bool is_late() { return setting("SIMCARD_LATE", 0); }

Stream* new_stream() {
  Lock lock(state);
  return streams.emplace_back(new Stream);
}

Stream* stream_of(cudaStream_t handle) {
  static Stream* defaults[16];
  if (uintptr_t(handle) > 2) return reinterpret_cast<Stream*>(handle);
  Lock lock(state);
  Stream*& own = defaults[current_device()];
  return own ? own : own = new_stream();
}

// As on a card, a kernel's fault spoils the context for good.
cudaError_t verdict() { return has_failed ? fail(cudaErrorLaunchFailure, nullptr) : cudaSuccess; }

void run(const Work& work) {
  ++depth;
  if (!has_failed && !work()) has_failed = true;
  --depth;
}

// The thread whose turn it is may be running a kernel, which needs Python's lock.
std::unique_lock<std::recursive_mutex> take_turn() {
  std::unique_lock turn(running, std::try_to_lock);
  if (!turn) {
    void* python = PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    turn.lock();
    if (python) PyEval_RestoreThread(python);
  }
  return turn;
}

cudaError_t run_until(Stream* stream, size_t place) {
  ++fences;
  if (stream->done >= place) return verdict();
  auto turn = take_turn();
  while (stream->done < place) {
    Work work;
    {
      Lock lock(state);
      work = std::move(stream->waiting.front());
      stream->waiting.pop_front();
    }
    run(work);
    ++stream->done;
  }
  ++fences;
  return verdict();
}

cudaError_t spoil(const SharedGraph& graph, cudaError_t error, const char* why) {
  graph->is_broken = true;
  return fail(error, why);
}

cudaError_t spoil_all(const char* why) {
  Lock lock(state);
  for (Stream* each : streams)
    if (each->capture) each->capture->is_broken = true;
  return fail(cudaErrorStreamCaptureUnsupported, why);
}

bool is_captured(Event* event) { return event->capture && event->capture->is_open; }

cudaError_t submit(Stream* stream, Work work, bool promptly) {
  {
    std::unique_lock lock(state);
    if (auto& graph = stream->capture) {
      if (graph->is_broken) return fail(cudaErrorStreamCaptureInvalidated, nullptr);
      graph->nodes.push_back(std::move(work));
      graph->is_prompt |= promptly;
      ++graph->clocks[stream][stream];
      return cudaSuccess;
    }
    if (is_late()) {
      stream->waiting.push_back(std::move(work));
      size_t given = ++stream->given;
      lock.unlock();
      // A card's queue has an end too.
      return promptly || given - stream->done > 8192 ? run_until(stream, given) : verdict();
    }
  }
  run(work);
  return verdict();
}

Work fenced(Work work) {
  return [work = std::move(work)] { return ++fences, work(); };
}
}  // namespace

cudaError_t enqueue(cudaStream_t handle, Work work) {
  return submit(stream_of(handle), fenced(std::move(work)), false);
}

cudaError_t enqueue_promptly(cudaStream_t handle, Work work) {
  return submit(stream_of(handle), fenced(std::move(work)), true);
}

cudaError_t await_device() {
  for (size_t i = 0; i < streams.size() && !depth; i++) run_until(streams[i], streams[i]->given);
  return verdict();
}

cudaError_t refuse_during_capture(const char* call) {
  bool is_refused =
      thread_mode != cudaStreamCaptureModeRelaxed &&
      (own_captures || (thread_mode == cudaStreamCaptureModeGlobal && global_captures));
  return is_refused ? spoil_all(call) : cudaSuccess;
}

extern "C" {
// For Python, whose kernels are numbered closures. 0: it runs at once, 1: later, 2: at each replay.
int simcard_timing(cudaStream_t handle) { return stream_of(handle)->capture ? 2 : is_late(); }
int simcard_enqueue(cudaStream_t handle, int (*call)(long), long number) {
  return submit(stream_of(handle), [=] { return call(number) == 0; }, false);
}
long simcard_fences() { return fences; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int priority) {
  open_context();
  Stream* stream = new_stream();
  stream->priority = priority;
  *out = reinterpret_cast<cudaStream_t>(stream);
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
  return cudaStreamCreateWithPriority(out, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithFlags(out, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* out) {
  *out = stream_of(handle)->priority;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Stream* stream = stream_of(handle);
  if (stream->capture)
    return spoil(stream->capture, cudaErrorStreamCaptureUnsupported,
                 "a wait for a captured stream");
  return run_until(stream, stream->given);
}
cudaError_t cudaStreamQuery(cudaStream_t handle) { return cudaStreamSynchronize(handle); }
cudaError_t cudaDeviceSynchronize() {
  return open_captures ? spoil_all("cudaDeviceSynchronize during a capture") : await_device();
}
cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t call, void* data) {
  return enqueue(handle, [=] { return call(data), true; });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
  *out = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete reinterpret_cast<Event*>(handle);
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned flags) {
  Lock lock(state);
  Stream* stream = stream_of(on);
  Event* event = reinterpret_cast<Event*>(handle);
  if (!stream->capture)
    *event = {stream, stream->given};
  else if (flags != cudaEventRecordExternal)
    *event = {nullptr, 0, stream->capture, stream->capture->clocks[stream]};
  else
    stream->capture->external.push_back(handle);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  return cudaEventRecordWithFlags(handle, on, 0);
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  Event* event = reinterpret_cast<Event*>(handle);
  if (is_captured(event))
    return spoil(event->capture, cudaErrorCapturedEvent, "a wait for a captured event");
  if (auto error = refuse_during_capture("a wait for an event, during a capture")) return error;
  return event->stream ? run_until(event->stream, event->place) : verdict();
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Event* event = reinterpret_cast<Event*>(handle);
  if (is_captured(event)) return cudaEventSynchronize(handle);
  if (auto error = refuse_during_capture("a poll of an event, during a capture")) return error;
  if (!event->stream || event->stream->done >= event->place) return verdict();
  // The second poll finishes the work. NCCL's watchdog polls too, and may not run Python.
  bool may_run = !depth && PyGILState_GetThisThreadState && PyGILState_GetThisThreadState();
  return may_run && std::exchange(event->was_polled, true) ? cudaEventSynchronize(handle)
                                                           : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t on, cudaEvent_t handle, unsigned flags) {
  std::unique_lock lock(state);
  Stream* stream = stream_of(on);
  Event* event = reinterpret_cast<Event*>(handle);
  if (is_captured(event)) {
    if (stream->capture && stream->capture != event->capture)
      return spoil(stream->capture, cudaErrorStreamCaptureMerge, "two captures would merge");
    stream->capture = event->capture;
    Clock& own = stream->capture->clocks[stream];
    for (auto [other, count] : event->clock) own[other] = std::max(own[other], count);
    return cudaSuccess;
  }
  if (!event->stream || flags == cudaEventWaitExternal) return cudaSuccess;
  if (stream->capture)
    return spoil(stream->capture, cudaErrorStreamCaptureIsolation, "a wait for uncaptured work");
  lock.unlock();
  return enqueue(
      on, [other = event->stream, place = event->place] { return !run_until(other, place); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long ids;
  Lock lock(state);
  Stream* stream = stream_of(handle);
  if (!handle || stream->capture)
    return fail(cudaErrorIllegalState, "this stream cannot be captured");
  stream->capture = std::make_shared<Graph>(Graph{{}, stream, ++ids, mode});
  stream->capture->clocks[stream];
  ++open_captures;
  own_captures += mode != cudaStreamCaptureModeRelaxed;
  global_captures += mode == cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* out) {
  Lock lock(state);
  Stream* stream = stream_of(handle);
  SharedGraph graph = stream->capture;
  if (!graph || graph->origin != stream) return fail(cudaErrorStreamCaptureUnmatched, nullptr);
  bool is_joined = true;
  for (auto& [other, clock] : graph->clocks) {
    is_joined &= graph->clocks[stream][other] == clock[other];
    other->capture = nullptr;
  }
  graph->is_open = false;
  --open_captures;
  own_captures -= graph->mode != cudaStreamCaptureModeRelaxed;
  global_captures -= graph->mode == cudaStreamCaptureModeGlobal;
  *out = nullptr;
  if (graph->is_broken) return fail(cudaErrorStreamCaptureInvalidated, nullptr);
  if (!is_joined) return fail(cudaErrorStreamCaptureUnjoined, "a side stream was never awaited");
  *out = reinterpret_cast<cudaGraph_t>(new SharedGraph(graph));
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* out,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData**,
                                     size_t* count) {
  SharedGraph& graph = stream_of(handle)->capture;
  *status = !graph             ? cudaStreamCaptureStatusNone
            : graph->is_broken ? cudaStreamCaptureStatusInvalidated
                               : cudaStreamCaptureStatusActive;
  if (id && graph) *id = graph->id;
  if (out) *out = graph ? reinterpret_cast<cudaGraph_t>(&graph) : nullptr;
  if (nodes) *nodes = nullptr;
  if (count) *count = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = (*reinterpret_cast<SharedGraph*>(graph))->nodes.size();
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long) {
  *out = reinterpret_cast<cudaGraphExec_t>(new SharedGraph(*reinterpret_cast<SharedGraph*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t on) {
  SharedGraph graph = *reinterpret_cast<SharedGraph*>(handle);
  simcard_note("graph replay", "");
  Work replay = [graph] {
    for (const Work& node : graph->nodes)
      if (!node()) return false;
    return ++fences, true;
  };
  cudaError_t error = submit(stream_of(on), fenced(replay), graph->is_prompt);
  for (cudaEvent_t event : graph->external) cudaEventRecord(event, on);
  return error;
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned) {
  return cudaSuccess;
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}
}
