// The blocks of device and pinned memory, and the races between the streams that use them.
#pragma once

#include <list>

#include "queues.h"

namespace emulator {

struct Access {
  const char *begin, *end;
  bool writes;
  int stream;
  long step;
  std::string by;
};

enum class Kind { device, imported, pinned, registered };

struct Block {
  Kind kind;
  char *address;  // as the program knows it. A host read of device memory crashes, as on a GPU.
  size_t size;
  char *bytes;  // where the emulator finds the contents
  int device;
  int file = -1;
  std::list<Access> accesses;  // those that a later one may still race with

  bool on_device() const { return kind == Kind::device || kind == Kind::imported; }
};

inline auto &blocks = *new std::map<const char *, Block>;

inline Block *block_at(const void *pointer) {
  auto address = static_cast<const char *>(pointer);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  Block &block = std::prev(after)->second;
  return address < block.address + block.size ? &block : nullptr;
}

inline char *bytes_at(const void *pointer) {
  auto address = static_cast<char *>(const_cast<void *>(pointer));
  Block *block = block_at(address);
  return block ? block->bytes + (address - block->address) : address;
}

inline size_t allocated_bytes(int device) {
  size_t total = 0;
  for (auto &[_, block] : blocks)
    if (block.kind == Kind::device && block.device == device) total += block.size;
  return total;
}

inline void report_race(const Access &earlier, const Access &later) {
  auto describe = [](const Access &access) {
    return access.by + (access.writes ? " writes" : " reads") + " on stream " + std::to_string(access.stream);
  };
  process.races.push_back(describe(earlier) + ", then " + describe(later));
  dprintf(STDERR_FILENO, "emulator: RACE in process %d: %s\n", getpid(), process.races.back().c_str());
  trace("the later of them was queued here");
}

// Two accesses race if they overlap, one of them writes, and the clocks put neither before the other.
inline void note_access(Stream &stream, const void *pointer, size_t size, bool writes, std::string by) {
  Block *block = block_at(pointer);
  if (!block || !size) return;
  if (stream.capture)
    return stream.capture->nodes.push_back([=](Stream &on) { note_access(on, pointer, size, writes, by); });
  stream.clock.join(host_clock);
  auto begin = static_cast<const char *>(pointer);
  Access later{begin, begin + size, writes, stream.id, ++stream.clock[stream.id], std::move(by)};
  block->accesses.remove_if([&](const Access &earlier) {
    bool ordered = stream.clock[earlier.stream] >= earlier.step;
    bool overlaps = earlier.begin < later.end && later.begin < earlier.end;
    if (overlaps && !ordered && (writes || earlier.writes)) {
      report_race(earlier, later);
      return true;
    }
    bool covered = later.begin <= earlier.begin && earlier.end <= later.end && (writes || !earlier.writes);
    return host_clock[earlier.stream] >= earlier.step || (ordered && covered);
  });
  block->accesses.push_back(std::move(later));
}

}  // namespace emulator
