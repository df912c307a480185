// What every emulated call shares: the lock, the settings, the counts, contexts and errors.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace emulator {

// Read at each use, since a forked process may choose its own. __init__.py explains them.
inline double setting(const std::string &name, double otherwise) {
  const char *value = std::getenv(("CUDARPC_EMULATOR_" + name).c_str());
  return value ? std::atof(value) : otherwise;
}
inline int device_count() { return setting("GPUS", 2); }
inline size_t device_capacity() { return size_t(setting("MEMORY_MIB", 4096)) << 20; }
inline double largest_work() { return setting("LARGEST_WORK_MIB", 1e12) * (1 << 20); }

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A stream capture. Its streams run nothing, and leave their work here as the nodes of a graph.
struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  pthread_t thread;
  CUstream_st *origin;
  bool invalidated = false;
  std::vector<std::function<void(CUstream_st &)>> nodes;  // each queues itself on a stream
};

struct Process {
  std::recursive_mutex mutex;  // guards all of the emulator's state
  std::condition_variable_any changed;
  pid_t started_in = 0;
  cudaError_t fault = cudaSuccess;
  std::map<std::string, std::pair<cudaError_t, int>> refusals;  // a call's error, and how many more times
  std::map<std::string, long> counts;
  std::map<int, std::string> contexts;  // the call that made each device's
  std::vector<std::shared_ptr<Capture>> captures;  // those under way
  std::vector<std::string> races;
  std::map<std::string, std::string> stand_ins;

  Process() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] {
                     new (&get().mutex) std::recursive_mutex;
                     new (&get().changed) std::condition_variable_any;
                   });
  }

  // Never destroyed, like all state here: other libraries call CUDA from their own destructors.
  static Process &get() {
    static auto *process = new Process;
    return *process;
  }
};
inline Process &process = Process::get();

struct Lock : std::unique_lock<std::recursive_mutex> {
  Lock() : unique_lock(process.mutex) {}
};

struct Thread {
  int device = 0;
  bool has_context = false;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  long launches = 0;
  long host_waits = 0;
};
inline thread_local Thread this_thread;

inline cudaError_t failure(cudaError_t error) { return error ? this_thread.last_error = error : error; }

// Python's faulthandler answers the signal with this thread's stack.
inline void trace(const std::string &what) {
  if (!setting("TRACE", 0)) return;
  dprintf(STDERR_FILENO, "emulator: %s\n", what.c_str());
  std::raise(SIGUSR2);
}

inline void make_context(int device, const char *call) {
  if (process.contexts.try_emplace(device, call).second)
    trace(call + (" makes a context on GPU " + std::to_string(device)));
}

inline cudaError_t invalidate(Capture &capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.invalidated = true;
  trace("a capture is invalidated");
  return failure(error);
}

// For a call that CUDA counts as potentially unsafe. The rule is under cudaThreadExchangeStreamCaptureMode.
inline cudaError_t check_unsafe_call() {
  cudaError_t error = cudaSuccess;
  for (auto &capture : process.captures) {
    bool prohibited = pthread_equal(capture->thread, pthread_self())
                          ? capture->mode != cudaStreamCaptureModeRelaxed &&
                                this_thread.capture_mode != cudaStreamCaptureModeRelaxed
                          : capture->mode == cudaStreamCaptureModeGlobal &&
                                this_thread.capture_mode == cudaStreamCaptureModeGlobal;
    if (prohibited) error = invalidate(*capture);
  }
  return error;
}

inline bool is_unsafe_in_capture(const std::string &call) {
  for (const char *unsafe : {"cudaEventQuery", "cudaEventSynchronize", "cudaStreamQuery", "cudaStreamSynchronize",
                             "cudaMalloc", "cudaFree", "cudaHostAlloc", "cudaFreeHost", "cudaHostRegister",
                             "cudaHostUnregister", "cudaIpcOpenMemHandle", "cudaIpcCloseMemHandle", "cudaMemcpy"})
    if (call == unsafe) return true;
  return false;
}

// Each level includes those before it.
enum class Needs { driver, no_fault, context };

inline cudaError_t enter(const char *call, Needs needs) {
  process.counts[call]++;
  if (!process.started_in) process.started_in = getpid();
  if (process.started_in != getpid()) return failure(cudaErrorInitializationError);
  if (needs >= Needs::no_fault && process.fault) return failure(process.fault);
  if (auto refusal = process.refusals.find(call); refusal != process.refusals.end()) {
    auto &[error, times] = refusal->second;
    if (times-- > 0) return failure(error);
  }
  if (needs == Needs::context) {
    make_context(this_thread.device, call);
    this_thread.has_context = true;
  }
  return !process.captures.empty() && is_unsafe_in_capture(call) ? check_unsafe_call() : cudaSuccess;
}

}  // namespace emulator

// Opens a call of the runtime API: takes the lock, counts the call, and returns any error that is due.
#define ENTER(needs)   \
  emulator::Lock lock; \
  if (cudaError_t error = emulator::enter(__func__, emulator::Needs::needs)) return error
