// Devices, streams and events, behind the interface that torch.accelerator, torch.Stream and torch.Event use.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

#include "device_memory.h"
#include "simulator.h"

namespace simdev {

constexpr auto kSim = c10::DeviceType::PrivateUse1;

inline int index_of(c10::Device device) {
  const int index = device.has_index() ? device.index() : this_thread.device;
  TORCH_CHECK(index < kDeviceCount, "invalid device ordinal ", index);
  return index;
}

inline StreamKey key_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

inline Clock snapshot_of(StreamKey stream) {
  std::lock_guard lock(sim.mutex);
  return sim.timeline.clock(stream);
}

class Streams final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return c10::Device(kSim, this_thread.device); }
  void setDevice(c10::Device device) const override { this_thread.device = index_of(device); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) this_thread.device = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    return c10::Device(kSim, std::exchange(this_thread.device, index_of(device)));
  }

  c10::Stream getStream(c10::Device device) const override { return wrap(current_stream(index_of(device))); }
  c10::Stream getDefaultStream(c10::Device device) const override { return wrap({index_of(device), 0}); }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    const int index = index_of(device);
    std::lock_guard lock(sim.mutex);
    if (sim.reuse_streams) return wrap({index, 1 + sim.pool_streams_taken[index]++ % kPoolSize});
    return wrap({index, 1 + kPoolSize + sim.fresh_streams_taken[index]++});
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStreamFromGlobalPool(device, false);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const int index = index_of(stream.device());
    return wrap({index, std::exchange(this_thread.stream_ids[index], stream.id())});
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex event_device,
              c10::EventFlag) const override {
    TORCH_CHECK(event_device == -1 || event_device == stream.device_index(),
                "Event device index does not match recording stream's device index");
    std::lock_guard lock(sim.mutex);
    if (!*event) *event = new Event;
    const Work work = sim.timeline.enqueue(key_of(stream));
    *static_cast<Event*>(*event) = {work, sim.timeline.clock(work.stream)};
    sim.log("record " + work.stream.name());
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (!event) return;
    std::lock_guard lock(sim.mutex);
    const auto* recorded = static_cast<Event*>(event);
    sim.timeline.order_after(key_of(stream), recorded->clock);
    sim.log("wait " + key_of(stream).name() + "<-" + recorded->work.stream.name());
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  bool queryEvent(void* event) const override {
    if (!event) return true;
    TORCH_CHECK(!sim.failed, "the simulated device has failed");
    std::lock_guard lock(sim.mutex);
    auto* recorded = static_cast<Event*>(event);
    return poll(recorded->clock, std::exchange(recorded->polled, true));
  }

  bool queryStream(const c10::Stream& stream) const override {
    TORCH_CHECK(!sim.failed, "the simulated device has failed");
    std::lock_guard lock(sim.mutex);
    const Work last = sim.timeline.last_work(key_of(stream));
    const bool asked_before = std::exchange(polled_positions_[last.stream], last.position) == last.position;
    return poll(sim.timeline.clock(last.stream), asked_before);
  }

  void synchronizeEvent(void* event) const override {
    if (!event) return;
    std::unique_lock lock(sim.mutex);
    const Clock clock = static_cast<Event*>(event)->clock;
    lock.unlock();
    synchronize_host(clock);
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize_host(snapshot_of(key_of(stream)));
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    const int index = index_of(c10::Device(kSim, device));
    std::unique_lock lock(sim.mutex);
    const Clock clock = sim.timeline.device_clock(index);
    lock.unlock();
    synchronize_host(clock);
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    std::lock_guard lock(sim.mutex);
    note_record_stream(memory, key_of(stream));
  }

 private:
  struct Event {
    Work work;
    Clock clock;
    bool polled = false;
  };

  static c10::Stream wrap(StreamKey key) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kSim, key.device), key.id);
  }

  // The first poll says no, so that code which ignores the answer is caught.
  // The next says yes unless a gate is closed, so that polling loops end.
  static bool poll(const Clock& clock, bool asked_before) {
    if (sim.timeline.all_finished(clock)) return true;
    if (!asked_before || gate_before(clock)) return false;
    observe_finished(clock);
    return true;
  }

  mutable std::map<StreamKey, uint64_t> polled_positions_;
};

}  // namespace simdev
