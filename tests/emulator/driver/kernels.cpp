// See kernels.h.
#include "kernels.h"

#include "blocks.h"

namespace emulator {

long &pending_launches() { return this_thread.launches; }

void *host_address(const void *address) {
  Lock lock;
  return bytes_at(address);
}

void queue_kernel(StreamHandle on, const std::string &name, const std::vector<Span> &spans,
                  std::function<void()> run) {
  Lock lock;
  Stream &stream = use_stream(on.handle, on.device);
  for (const Span &span : spans) note_access(stream, span.address, span.size, span.written, name);
  auto is_too_large = [most = largest_work()](const Span &span) { return span.size > most; };
  if (std::ranges::none_of(spans, is_too_large)) return enqueue(stream, {std::move(run)});
  for (const Span &span : spans)  // so that a reduction gives the same each time
    if (span.written && !is_too_large(span))
      enqueue(stream, {[out = bytes_at(span.address), size = span.size] { std::memset(out, 0, size); }});
}

void order_streams(StreamHandle later, StreamHandle earlier) {
  Lock lock;
  order_after(use_stream(later.handle, later.device), stream_of(earlier.handle, earlier.device).mark());
}

void fail_device_assertion() {
  process.fault = cudaErrorAssert;
  process.changed.notify_all();
}

void note_stand_in(const std::string &name, const std::string &reason) {
  process.stand_ins[name] = reason.substr(0, std::min(reason.find('\n'), size_t(200)));
}

}  // namespace emulator
