#include "pinned_memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>

#include "device_memory.h"

namespace simdev {
namespace {

// Made and destroyed under the lock.
struct PinnedBuffer {
  char* const address;
  const size_t size;
  const bool owned;

  PinnedBuffer(char* address, size_t size, bool owned = true) : address(address), size(size), owned(owned) {
    if (!owned) return;
    pinned_usage.current += size;
    pinned_usage.peak = std::max(pinned_usage.peak, pinned_usage.current);
  }
  PinnedBuffer(const PinnedBuffer&) = delete;
  ~PinnedBuffer() {
    if (!owned) return;
    pinned_usage.current -= size;
    std::free(address);
  }
};

struct InFlight {
  Transfer transfer;
  std::string bytes;                     // what is being copied
  std::shared_ptr<PinnedBuffer> buffer;  // torch's host allocator, too, keeps a buffer until its copies end
};

auto& pinned_buffers = *new std::map<const char*, std::shared_ptr<PinnedBuffer>>;
auto& in_flight = *new std::list<InFlight>;

std::shared_ptr<PinnedBuffer> buffer_holding(const char* address) {
  auto after = pinned_buffers.upper_bound(address);
  if (after == pinned_buffers.begin()) return nullptr;
  const auto& buffer = std::prev(after)->second;
  return address < buffer->address + buffer->size ? buffer : nullptr;
}

bool is_all_poison(const char* bytes, size_t size) {
  return static_cast<unsigned char>(bytes[0]) == kPoison && std::memcmp(bytes, bytes + 1, size - 1) == 0;
}

void land(const InFlight& copy) {
  const auto& [address, size, direction, work] = copy.transfer;
  if (direction == Direction::kToHost) {
    if (!is_all_poison(address, size))
      sim.report("PINNED target written under copy on " + work.stream.name());
    std::memcpy(address, copy.bytes.data(), size);
  } else if (std::memcmp(address, copy.bytes.data(), size) != 0) {
    sim.report("PINNED source changed under copy on " + work.stream.name());
  }
}

void free_pinned(void* address) {
  std::lock_guard lock(sim.mutex);
  pinned_buffers.erase(static_cast<char*>(address));
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto* address = static_cast<char*>(std::aligned_alloc(64, size / 64 * 64 + 64));
    TORCH_CHECK_WITH(OutOfMemoryError, address, "the simulated device cannot pin ", size, " bytes");
    std::lock_guard lock(sim.mutex);
    pinned_buffers[address] = std::make_shared<PinnedBuffer>(address, size);
    return {address, address, free_pinned, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

void register_as_pinned(char* address, size_t size) {
  pinned_buffers[address] = std::make_shared<PinnedBuffer>(address, size, /*owned=*/false);
}

bool is_pinned(const void* address) { return buffer_holding(static_cast<const char*>(address)) != nullptr; }

// Streams may hand pinned bytes to each other with no host wait between. The earlier copy then lands first.
void make_way_for(const Transfer& next) {
  std::erase_if(in_flight, [&](const InFlight& copy) {
    const Transfer& earlier = copy.transfer;
    const bool overlaps = earlier.host_address < next.host_address + next.size &&
                          next.host_address < earlier.host_address + earlier.size;
    const bool conflicts = earlier.direction == Direction::kToHost || next.direction == Direction::kToHost;
    if (!overlaps || !conflicts) return false;
    if (!sim.timeline.precedes(earlier.work, next.work.stream)) {
      sim.report("PINNED copy on " + next.work.stream.name() + " unordered after copy on " +
                 earlier.work.stream.name());
    }
    land(copy);
    return true;
  });
}

void keep_in_flight(const Transfer& transfer) {
  if (sim.timeline.is_finished(transfer.work)) return;  // another thread has synchronised meanwhile
  char* address = transfer.host_address;
  in_flight.push_back({transfer, std::string(address, transfer.size), buffer_holding(address)});
  if (transfer.direction == Direction::kToHost) std::memset(address, kPoison, transfer.size);
}

void land_finished_transfers() {
  std::erase_if(in_flight, [](const InFlight& copy) {
    if (!sim.timeline.is_finished(copy.transfer.work)) return false;
    land(copy);
    return true;
  });
}

}  // namespace simdev
