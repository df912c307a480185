// Registration with torch, and the functions that Python calls through ctypes.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <cstring>

#include "device_memory.h"
#include "generator.h"
#include "pinned_memory.h"
#include "streams.h"

namespace simdev {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::DeviceIndex getCurrentDevice() const override { return this_thread.device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  bool isPinnedPtr(const void* address) const override {
    std::lock_guard lock(sim.mutex);
    return is_pinned(address);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generators[index_of(c10::Device(kSim, device))];
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<SimGenerator>(index_of(c10::Device(kSim, device)));
  }
};

// The text stays valid until this thread's next call.
const char* take(std::string& text) {
  static thread_local std::string taken;
  std::lock_guard lock(sim.mutex);
  taken = std::exchange(text, "");
  return taken.c_str();
}

// Two values of cudaError_t.
constexpr int kInvalidValue = 1, kIllegalAddress = 700;

// _device_module.py makes these handles.
StreamKey stream_named(intptr_t handle) { return {static_cast<int>(handle % 16), handle / 16}; }

}  // namespace

extern "C" {

void simdev_register() {
  c10::impl::registerDeviceGuard(kSim, new Streams);
  c10::SetAllocator(kSim, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

void simdev_adopt_default_generator(c10::GeneratorImpl* generator) {
  default_generators[generator->device().index()] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int simdev_device_count() { return kDeviceCount; }
int simdev_current_device() { return this_thread.device; }
int64_t simdev_host_waits() { return this_thread.host_waits; }
const char* simdev_take_races() { return take(sim.races); }
const char* simdev_take_trace() { return take(sim.trace); }

void simdev_reuse_streams(bool reuse) {
  std::lock_guard lock(sim.mutex);
  sim.reuse_streams = reuse;
}

void simdev_limit_allocations(int64_t size) { sim.largest_allocation = size; }
void simdev_fail() { sim.failed = true; }

void simdev_register_as_pinned(char* address, int64_t size) {
  std::lock_guard lock(sim.mutex);
  register_as_pinned(address, size);
}

// These three stand for CUDA's calls of the same shape. A copy is between a device and a ring.
int simdev_memcpy_async(char* target, char* source, size_t size, int /*kind*/, intptr_t stream) {
  if (sim.failed) return kIllegalAddress;
  std::lock_guard lock(sim.mutex);
  const bool to_host = is_pinned(target);
  char* slot = to_host ? target : source;
  const Region region = region_at(to_host ? source : target, size);
  if (!region.block || !is_pinned(slot + size - 1)) return kInvalidValue;
  const Transfer transfer{slot, size, to_host ? Direction::kToHost : Direction::kToDevice,
                          sim.timeline.enqueue(stream_named(stream))};
  note_access(region, to_host ? Use::kRead : Use::kWrite, transfer.work, "a ring's copy");
  make_way_for(transfer);
  std::memcpy(target, source, size);
  keep_in_flight(transfer);
  return 0;
}

int simdev_event_record(void* event, intptr_t stream) {
  const StreamKey key = stream_named(stream);
  Streams().record(&event, c10::Stream(c10::Stream::UNSAFE, c10::Device(kSim, key.device), key.id), -1, {});
  return 0;
}

int simdev_event_synchronize(void* event) {
  if (sim.failed) return kIllegalAddress;
  Streams().synchronizeEvent(event);
  return 0;
}

int64_t simdev_device_bytes(int device) {
  std::lock_guard lock(sim.mutex);
  return device_bytes(device);
}

int64_t simdev_pinned_bytes() {
  std::lock_guard lock(sim.mutex);
  return pinned_usage.current;
}

int64_t simdev_peak_pinned_bytes() {
  std::lock_guard lock(sim.mutex);
  return pinned_usage.peak;
}

int64_t simdev_close_gate(int device, int64_t stream_id, double patience) {
  std::lock_guard lock(sim.mutex);
  const Work work = sim.timeline.enqueue({device, stream_id});
  sim.closed_gates[++sim.gates_made] = {work, std::chrono::duration<double>(patience)};
  return sim.gates_made;
}

void simdev_open_gate(int64_t gate) {
  std::lock_guard lock(sim.mutex);
  sim.closed_gates.erase(gate);
  sim.gates_changed.notify_all();
}

bool simdev_wait_until_gate_blocks(int64_t gate, double timeout) {
  std::unique_lock lock(sim.mutex);
  return sim.gates_changed.wait_for(lock, std::chrono::duration<double>(timeout), [&] {
    auto found = sim.closed_gates.find(gate);
    return found != sim.closed_gates.end() && found->second.blocked_a_thread;
  });
}

void simdev_reset() {
  std::lock_guard lock(sim.mutex);
  sim.closed_gates.clear();
  sim.gates_changed.notify_all();
  for (int device = 0; device < kDeviceCount; ++device) observe_finished(sim.timeline.device_clock(device));
  sim.pool_streams_taken = {};
  sim.largest_allocation = SIZE_MAX;
  sim.failed = false;
  sim.races.clear();
  sim.trace.clear();
  pinned_usage.peak = pinned_usage.current;
  this_thread = {};
}

}  // extern "C"
}  // namespace simdev
