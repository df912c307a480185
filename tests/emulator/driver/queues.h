// Streams, as queues of work that runs as late as CUDA's rules allow.
//
// Nothing runs when it is queued. A stream advances when the host waits for it or polls it, and then it
// first advances the streams that it waits for. So whoever skips a wait sees the old bytes.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <memory>
#include <thread>

#include "process.h"

namespace emulator {

using Stream = CUstream_st;

// A vector clock: for each stream, how many of its steps are known to come earlier.
struct Clock {
  std::vector<long> steps;

  long &operator[](size_t stream) {
    if (stream >= steps.size()) steps.resize(stream + 1);
    return steps[stream];
  }
  void join(const Clock &other) {
    if (other.steps.size() > steps.size()) steps.resize(other.steps.size());
    for (size_t i = 0; i < other.steps.size(); i++) steps[i] = std::max(steps[i], other.steps[i]);
  }
};

// All that a stream had queued at some moment. An event is one of these.
struct Mark {
  Stream *stream = nullptr;
  long steps = 0;
  Clock clock;
  double due = 0;  // when the slow kernels before it end
  std::shared_ptr<Capture> capture;  // which the stream was part of
};

// Keeps a stream busy until a time, which `release` brings forward.
using Hold = std::shared_ptr<double>;

struct Step {
  std::function<void()> run;
  Hold hold;
  Stream *awaited = nullptr;
  long awaited_steps = 0;
};

}  // namespace emulator

struct CUstream_st {
  int id, device, priority;
  bool blocking;  // whether it takes turns with its device's default stream
  std::deque<emulator::Step> queue;
  long finished = 0;
  emulator::Clock clock;
  double due = 0;
  std::shared_ptr<emulator::Capture> capture;

  long queued() const { return finished + queue.size(); }
  emulator::Mark mark() { return {this, queued(), clock, std::max(due, emulator::now()), capture}; }
};

namespace emulator {

inline auto &streams = *new std::vector<Stream *>;
inline auto &default_streams = *new std::map<int, Stream *>;
// What any thread has waited for precedes all that is queued afterwards.
inline Clock &host_clock = *new Clock;

// Beyond this a stream runs its oldest step unasked, so that a program that never waits stays small.
constexpr size_t QUEUE_LIMIT = 1024;

inline Stream *new_stream(int device, int priority, bool blocking) {
  return streams.emplace_back(new Stream{int(streams.size()), device, priority, blocking});
}

// Runs the stream's first `steps` steps. Returns the hold that stopped it, if one did.
inline Hold advance(Stream &stream, long steps) {
  while (stream.finished < steps && !process.fault) {
    Step &next = stream.queue.front();
    if (next.hold && *next.hold > now()) return next.hold;
    if (next.awaited)
      if (Hold hold = advance(*next.awaited, next.awaited_steps)) return hold;
    if (next.run) next.run();
    stream.queue.pop_front();
    stream.finished++;
  }
  return nullptr;
}

inline void enqueue(Stream &stream, Step step) {
  if (stream.capture) return stream.capture->nodes.push_back([step](Stream &on) { enqueue(on, step); });
  stream.queue.push_back(std::move(step));
  if (stream.queue.size() > QUEUE_LIMIT) advance(stream, stream.queued() - QUEUE_LIMIT);
}

inline void order_after(Stream &stream, const Mark &mark) {
  if (mark.capture || stream.capture) return;  // a graph's nodes run in the order of their capture
  stream.clock.join(mark.clock);
  stream.due = std::max(stream.due, mark.due);
  if (mark.stream && mark.stream != &stream && mark.stream->finished < mark.steps)
    enqueue(stream, {.awaited = mark.stream, .awaited_steps = mark.steps});
}

inline bool is_default(cudaStream_t handle) {
  return !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
}

inline Stream &stream_of(cudaStream_t handle, int device = this_thread.device) {
  if (!is_default(handle)) return *handle;
  Stream *&stream = default_streams[device];
  return *(stream ? stream : stream = new_stream(device, 0, false));
}

// The stream, ready for more work: the default stream and blocking streams wait for each other.
inline Stream &use_stream(cudaStream_t handle, int device = this_thread.device) {
  Stream &stream = stream_of(handle, device);
  if (stream.blocking) order_after(stream, stream_of(nullptr, stream.device).mark());
  if (is_default(handle))
    for (Stream *other : streams)
      if (other->blocking && other->device == device) {
        if (other->capture) invalidate(*other->capture, cudaErrorStreamCaptureImplicit);
        order_after(stream, other->mark());
      }
  return stream;
}

inline Hold hold_until(Stream &stream, double time) {
  auto hold = std::make_shared<double>(time);
  enqueue(stream, {.hold = hold});
  return hold;
}

inline void release(const Hold &hold) {
  *hold = 0;
  process.changed.notify_all();
}

inline void keep_busy(Stream &stream, double seconds) {
  if (seconds > 0) hold_until(stream, stream.due = std::max(stream.due, now()) + seconds);
}

// Blocks until the work before `mark` has run. It is a copy, since its event may go while the lock is open.
inline cudaError_t reach(Lock &lock, Mark mark) {
  while (Hold hold = mark.stream ? advance(*mark.stream, mark.steps) : nullptr)
    process.changed.wait_for(lock, std::chrono::duration<double>(std::min(*hold - now(), 60.0)));
  return failure(process.fault);
}

inline cudaError_t host_wait(Lock &lock, Mark mark) {
  if (mark.capture) return invalidate(*mark.capture);
  this_thread.host_waits++;
  cudaError_t error = reach(lock, mark);
  host_clock.join(mark.clock);
  return error;
}

inline cudaError_t host_poll(const Mark &mark) {
  if (mark.capture) return invalidate(*mark.capture);
  if (mark.stream && advance(*mark.stream, mark.steps)) return failure(cudaErrorNotReady);
  host_clock.join(mark.clock);
  return failure(process.fault);
}

constexpr int ALL_DEVICES = -1;

inline cudaError_t host_wait_for_device(Lock &lock, int device) {
  std::vector<Mark> marks;
  for (Stream *stream : streams)
    if (device == ALL_DEVICES || stream->device == device) marks.push_back(stream->mark());
  this_thread.host_waits++;
  for (const Mark &mark : marks) {
    reach(lock, mark);
    host_clock.join(mark.clock);
  }
  return failure(process.fault);
}

// Queues work that must run though nobody waits for it, and that may block. It gets a thread, and no lock.
inline void enqueue_on_thread(Stream &stream, std::function<void()> work) {
  Mark before = stream.mark();
  Hold hold = hold_until(stream, INFINITY);
  std::thread([=] {
    Lock lock;
    if (reach(lock, before) == cudaSuccess) {
      lock.unlock();
      work();
      lock.lock();
    }
    release(hold);
  }).detach();
}

}  // namespace emulator
