// Registration with torch, and the functions that Python calls through ctypes.
#include <ATen/detail/PrivateUse1HooksInterface.h>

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
