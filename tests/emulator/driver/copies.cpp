// The calls that copy and set memory.
#include <cstring>

#include "blocks.h"

using namespace emulator;

namespace {

// Up to this size, the driver takes a copy of pageable memory and returns. Beyond it, the host waits.
constexpr size_t STAGED_BYTES = 64 << 10;

std::string place_of(const Block *block) { return !block ? "pageable" : block->on_device() ? "device" : "pinned"; }

bool overruns(const void *pointer, size_t size) {
  Block *block = block_at(pointer);
  return block && static_cast<const char *>(pointer) + size > block->address + block->size;
}

cudaError_t queue_copy(Lock &lock, void *target, const void *source, size_t size, cudaStream_t handle,
                       bool synchronous) {
  if (overruns(target, size) || overruns(source, size)) return failure(cudaErrorInvalidValue);
  Block *from = block_at(source), *to = block_at(target);
  std::string name = "copy " + place_of(from) + ">" + place_of(to);
  process.counts[name]++;
  process.counts[name + " bytes"] += size;

  Stream &stream = use_stream(handle);
  note_access(stream, source, size, false, name);
  note_access(stream, target, size, true, name);
  keep_busy(stream, setting("COPY_SECONDS", 0));
  char *out = bytes_at(target), *in = bytes_at(source);
  bool staged = !from && size <= STAGED_BYTES;
  if (staged)
    enqueue(stream, {[out, bytes = std::string(in, size)] { bytes.copy(out, bytes.size()); }});
  else if (size <= largest_work())
    enqueue(stream, {[=] { std::memmove(out, in, size); }});

  bool within_devices = from && from->on_device() && to && to->on_device();
  bool blocks_host = !to || (!from && !staged) || (synchronous && !within_devices);
  return blocks_host ? host_wait(lock, stream.mark()) : cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind) {
  ENTER(context);
  return queue_copy(lock, target, source, size, nullptr, true);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  ENTER(context);
  return queue_copy(lock, target, source, size, stream, false);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int, const void *source, int, size_t size, cudaStream_t stream) {
  ENTER(context);
  return queue_copy(lock, target, source, size, stream, false);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t handle) {
  ENTER(context);
  if (overruns(target, size)) return failure(cudaErrorInvalidValue);
  Stream &stream = use_stream(handle);
  note_access(stream, target, size, true, "memset");
  enqueue(stream, {[=, out = bytes_at(target)] { std::memset(out, value, size); }});
  return cudaSuccess;
}

cudaError_t cudaMemset(void *target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, nullptr);
}
}
