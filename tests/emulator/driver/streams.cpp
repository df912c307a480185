// The runtime's calls on streams and events.
#include "queues.h"

using namespace emulator;

struct CUevent_st {
  int device;
  unsigned flags;
  Mark mark;
};

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  ENTER(context);
  *stream = new_stream(this_thread.device, priority, !(flags & cudaStreamNonBlocking));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

// The queue stays, since its work may be unfinished.
cudaError_t cudaStreamDestroy(cudaStream_t) {
  ENTER(no_fault);
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  ENTER(no_fault);
  *priority = stream_of(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int *device) {
  ENTER(no_fault);
  *device = stream_of(stream).device;
  return cudaSuccess;
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
  ENTER(no_fault);
  *flags = is_default(stream) || stream->blocking ? cudaStreamDefault : cudaStreamNonBlocking;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ENTER(context);
  return host_poll(use_stream(stream).mark());
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ENTER(context);
  return host_wait(lock, use_stream(stream).mark());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  ENTER(context);
  Stream &stream = use_stream(handle);
  if (auto &capture = event->mark.capture) {  // the stream joins it
    if (!std::ranges::count(process.captures, capture)) return failure(cudaErrorCapturedEvent);
    if (is_default(handle)) return invalidate(*capture, cudaErrorStreamCaptureImplicit);
    stream.capture = capture;
  } else if (stream.capture && event->mark.stream) {
    return invalidate(*stream.capture, cudaErrorStreamCaptureIsolation);
  }
  order_after(stream, event->mark);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void *argument) {
  ENTER(context);
  Stream &stream = use_stream(handle);
  enqueue_on_thread(stream, [=, before = stream.clock] {
    Lock lock;
    host_clock.join(before);  // the function may tell any thread that this work is done
    lock.unlock();
    function(argument);
  });
  return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t handle, cudaStreamCallback_t function, void *argument, unsigned) {
  using Call = std::function<void()>;
  auto call_once = [](void *call) { (*std::unique_ptr<Call>(static_cast<Call *>(call)))(); };
  return cudaLaunchHostFunc(handle, call_once, new Call([=] { function(handle, cudaSuccess, argument); }));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  ENTER(context);
  if (flags & cudaEventInterprocess) process.counts["interprocess event"]++;
  *event = new CUevent_st{this_thread.device, flags};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ENTER(no_fault);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  ENTER(context);
  Stream &stream = use_stream(handle);
  if (event->device != stream.device) return failure(cudaErrorInvalidResourceHandle);
  event->mark = stream.mark();
  // Another process cannot advance our streams, so what it may wait for is finished here.
  return event->flags & cudaEventInterprocess ? reach(lock, event->mark) : cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER(no_fault);
  if (!process.contexts.contains(this_thread.device)) process.counts["event query with no context"]++;
  return host_poll(event->mark);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER(no_fault);
  return host_wait(lock, event->mark);
}

// Only slow kernels take time, so this is mostly the host's time between the two records.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  ENTER(no_fault);
  for (cudaEvent_t event : {start, end})
    if (cudaError_t error = host_poll(event->mark)) return error;
  *milliseconds = (end->mark.due - start->mark.due) * 1e3;
  return cudaSuccess;
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t) {
  ENTER(context);
  *handle = {};
  return cudaSuccess;
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t) {
  ENTER(context);
  *event = new CUevent_st{this_thread.device};
  return cudaSuccess;
}
}
