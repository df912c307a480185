// Stream capture and graphs. process.h has the rule for the three modes. A replay repeats its random numbers.
#include "queues.h"

using namespace emulator;

struct CUgraph_st : Capture {};

extern "C" {

// Torch has seen it make a context. It only swaps a variable of the thread, so it is not counted.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  Lock lock;
  make_context(this_thread.device, __func__);
  std::swap(*mode, this_thread.capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  ENTER(context);
  if (is_default(stream)) return failure(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return failure(cudaErrorIllegalState);
  static unsigned long long captures = 0;
  stream->capture = process.captures.emplace_back(new Capture{++captures, mode, pthread_self(), stream});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  ENTER(context);
  std::shared_ptr<Capture> capture = stream_of(stream).capture;
  if (!capture) return failure(cudaErrorIllegalState);
  std::erase(process.captures, capture);
  for (Stream *each : streams)
    if (each->capture == capture) each->capture = nullptr;
  *graph = capture->invalidated ? nullptr : new CUgraph_st{*capture};
  return failure(capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  ENTER(driver);
  if (is_default(handle))
    for (auto &other : process.captures)
      if (other->origin->blocking && other->origin->device == this_thread.device)
        return failure(cudaErrorStreamCaptureImplicit);
  Capture *capture = is_default(handle) ? nullptr : handle->capture.get();
  *status = !capture              ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
  ENTER(context);
  *executable = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  ENTER(context);
  Stream &stream = use_stream(handle);
  for (auto &queue_on : reinterpret_cast<cudaGraph_t>(executable)->nodes) queue_on(stream);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}
}
