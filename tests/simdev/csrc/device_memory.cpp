#include "device_memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <vector>

namespace simdev {
namespace {

struct Access {
  size_t begin;
  size_t end;
  Use use;
  Work work;
  std::string op;
};

struct Block {
  size_t size;
  StreamKey home;                // the stream that was current when it was allocated
  std::set<StreamKey> recorded;  // the streams named in record_stream
  std::vector<Access> accesses;
};

auto& blocks = *new std::map<const void*, Block>;

// torch's caching allocator hands a freed block to its home stream at once, or, after record_stream,
// when the recorded streams have run all that they hold now. Any other use may meet the next owner.
bool ends_before_reuse(const Block& block, Work work) {
  auto precedes = [&](StreamKey stream) { return sim.timeline.precedes(work, stream); };
  return precedes(block.home) || std::any_of(block.recorded.begin(), block.recorded.end(), precedes);
}

void free_block(void* address) {
  std::lock_guard lock(sim.mutex);
  const Block& block = blocks.at(address);
  for (const Access& access : block.accesses) {
    if (!ends_before_reuse(block, access.work)) {
      sim.report("FREE block of " + block.home.name() + " still used by " + access.op + " on " +
                 access.work.stream.name());
      break;
    }
  }
  blocks.erase(address);
  std::free(address);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    const c10::Device device(c10::DeviceType::PrivateUse1, this_thread.device);
    if (size == 0) return {nullptr, device};
    void* address = size > sim.largest_allocation ? nullptr : std::aligned_alloc(64, (size + 63) / 64 * 64);
    TORCH_CHECK_WITH(OutOfMemoryError, address, "the simulated device cannot allocate ", size, " bytes");
    std::memset(address, kPoison, size);

    std::lock_guard lock(sim.mutex);
    const StreamKey home = current_stream(device.index());
    // The block's last owner may still be at work on the home stream, so allocating counts as a write.
    const Access last_owner{0, size, Use::kWrite, sim.timeline.enqueue(home), "the block's last owner"};
    blocks[address] = {size, home, {}, {last_owner}};
    return {address, address, free_block, device};
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

void note_access(Region region, Use use, Work work, const std::string& op) {
  auto found = blocks.find(region.block);
  if (found == blocks.end()) return;
  std::vector<Access>& accesses = found->second.accesses;

  for (const Access& earlier : accesses) {
    const bool overlaps = earlier.begin < region.end && region.begin < earlier.end;
    const bool conflicts = use == Use::kWrite || earlier.use == Use::kWrite;
    if (overlaps && conflicts && !sim.timeline.precedes(earlier.work, work.stream)) {
      sim.report("RACE " + op + (use == Use::kWrite ? " writes on " : " reads on ") + work.stream.name() +
                 " unordered after " + earlier.op + " on " + earlier.work.stream.name());
      break;
    }
  }

  // Forget an access once it is over, or when whatever races with it would race with this one too.
  std::erase_if(accesses, [&](const Access& earlier) {
    const bool covered = region.begin <= earlier.begin && earlier.end <= region.end &&
                         (use == Use::kWrite || earlier.use == Use::kRead);
    return sim.timeline.is_finished(earlier.work) ||
           (covered && sim.timeline.precedes(earlier.work, work.stream));
  });
  accesses.push_back({region.begin, region.end, use, work, op});
}

void note_record_stream(const c10::DataPtr& memory, StreamKey stream) {
  if (memory.get_deleter() != free_block) return;  // as in CUDA, a silent no-op on memory of another owner
  Block& block = blocks.at(memory.get());
  block.recorded.insert(stream);
  sim.log("record_stream " + stream.name() + " " + std::to_string(block.size) + " bytes");
}

Region region_at(const char* address, size_t size) {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return {};
  const auto& [start, block] = *std::prev(after);
  const size_t begin = address - static_cast<const char*>(start);
  return begin + size <= block.size ? Region{start, begin, begin + size} : Region{};
}

int64_t device_bytes(int device) {
  int64_t total = 0;
  for (const auto& [address, block] : blocks) {
    if (block.home.device == device) total += block.size;
  }
  return total;
}

}  // namespace simdev
