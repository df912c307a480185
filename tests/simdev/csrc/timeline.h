// Which work is ordered after which: streams, vector clocks and what the host knows to be finished.
// Nothing here locks; see simulator.h.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>

namespace simdev {

struct StreamKey {
  int device;
  int64_t id;  // 0 is the device's default stream

  auto operator<=>(const StreamKey&) const = default;
  std::string name() const { return "d" + std::to_string(device) + "s" + std::to_string(id); }
};

// One piece of work: the `position`th that was queued on `stream`, counting from 1.
struct Work {
  StreamKey stream;
  uint64_t position;
};

// For each stream, the position of its last work that comes before some point in the program.
// Finished work comes before everything and is left out, so clocks stay small however many streams exist.
using Clock = std::map<StreamKey, uint64_t>;

inline bool includes(const Clock& clock, Work work) {
  auto entry = clock.find(work.stream);
  return entry != clock.end() && entry->second >= work.position;
}

// Models the slowest device that CUDA's rules allow: work is finished only once the host has seen it finish.
// The host is one observer, so what one thread has seen orders the later work of every thread.
class Timeline {
 public:
  // Queues one piece of work.
  Work enqueue(StreamKey key) {
    Stream& stream = streams_[key];
    stream.clock[key] = ++stream.queued;
    return {key, stream.queued};
  }

  Work last_work(StreamKey key) { return {key, streams_[key].queued}; }

  // Everything that comes before the next work of this stream.
  const Clock& clock(StreamKey key) { return streams_[key].clock; }

  // Everything that was queued on this device, and all that it waits for.
  Clock device_clock(int device) {
    Clock all;
    for (auto& [key, stream] : streams_) {
      if (key.device != device) continue;
      drop_finished(stream.clock);
      merge(all, stream.clock);
    }
    return all;
  }

  // Makes the stream's later work wait for `earlier`.
  void order_after(StreamKey key, const Clock& earlier) {
    Clock& own = streams_[key].clock;
    merge(own, earlier);
    drop_finished(own);
  }

  void finish(const Clock& clock) {
    for (const auto& [key, position] : clock) {
      Stream& stream = streams_[key];
      if (stream.finished < position) stream.finished = position;
    }
  }

  bool is_finished(Work work) { return streams_[work.stream].finished >= work.position; }

  bool all_finished(const Clock& clock) {
    for (const auto& [key, position] : clock) {
      if (!is_finished({key, position})) return false;
    }
    return true;
  }

  // Whether `work` is sure to be over before the next work of this stream starts.
  bool precedes(Work work, StreamKey key) { return is_finished(work) || includes(clock(key), work); }

 private:
  struct Stream {
    uint64_t queued = 0;
    uint64_t finished = 0;
    Clock clock;
  };

  void drop_finished(Clock& clock) {
    std::erase_if(clock, [&](const auto& entry) { return is_finished({entry.first, entry.second}); });
  }

  void merge(Clock& into, const Clock& from) {
    for (const auto& [key, position] : from) {
      if (!is_finished({key, position}) && !includes(into, {key, position})) into[key] = position;
    }
  }

  std::map<StreamKey, Stream> streams_;
};

}  // namespace simdev
