// The state that all parts of the simulator share, and the host's ways of waiting for the device.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>

#include "timeline.h"

namespace simdev {

constexpr int kDeviceCount = 4;
constexpr int kPoolSize = 32;  // streams a device, as in torch's CUDA pool

// Work that counts as running until a test opens the gate.
struct Gate {
  Work work;
  std::chrono::duration<double> patience;  // a wait in C++ is deaf to pytest's timeout, so it has its own
  bool blocked_a_thread = false;
};

struct Simulator {
  // Guards all state, that of the memory files too. Never take the GIL while holding it. Copying or
  // dropping a Tensor or a Storage can take the GIL, so pass plain addresses and sizes under the lock.
  std::mutex mutex;
  std::condition_variable gates_changed;

  Timeline timeline;
  std::map<int64_t, Gate> closed_gates;
  int64_t gates_made = 0;

  size_t largest_allocation = SIZE_MAX;
  bool failed = false;  // as after a kernel's illegal access

  bool reuse_streams = true;
  std::array<int64_t, kDeviceCount> pool_streams_taken{};
  std::array<int64_t, kDeviceCount> fresh_streams_taken{};

  std::string races;
  std::string trace;

  void report(const std::string& race) { races += race + "\n"; }
  void log(const std::string& step) { trace += step + "\n"; }
};

// Never destroyed: tensors are still being freed while the process exits.
inline Simulator& sim = *new Simulator;

struct ThreadState {
  int device = 0;
  std::array<int64_t, kDeviceCount> stream_ids{};
  int64_t host_waits = 0;
};

inline thread_local ThreadState this_thread;

inline StreamKey current_stream(int device) { return {device, this_thread.stream_ids[device]}; }

// Call these with the lock held.
Gate* gate_before(const Clock& clock);  // a closed gate that holds this work back, if there is one
void observe_finished(const Clock& clock);

// Call these without it. Each counts as a host wait and blocks while a gate holds the work back.
void synchronize_host(const Clock& clock);
void stall_host(const Clock& clock);  // a wait that a real driver may skip, so it orders nothing

}  // namespace simdev
