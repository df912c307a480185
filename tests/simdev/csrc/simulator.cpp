#include "simulator.h"

#include <c10/util/Exception.h>

#include "pinned_memory.h"

// The interpreter exports these. Declaring them here spares the build a need for Python's headers.
extern "C" {
struct _ts;
int PyGILState_Check();
_ts* PyEval_SaveThread();
void PyEval_RestoreThread(_ts*);
}

namespace simdev {
namespace {

// Releases the GIL if this thread holds it.
class WithoutGil {
 public:
  WithoutGil() : saved_(PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (saved_) PyEval_RestoreThread(saved_);
  }

 private:
  _ts* saved_;
};

}  // namespace

Gate* gate_before(const Clock& clock) {
  for (auto& [id, gate] : sim.closed_gates) {
    if (includes(clock, gate.work)) return &gate;
  }
  return nullptr;
}

void observe_finished(const Clock& clock) {
  sim.timeline.finish(clock);
  land_finished_transfers();
}

void stall_host(const Clock& clock) {
  ++this_thread.host_waits;
  const auto start = std::chrono::steady_clock::now();
  WithoutGil without_gil;  // before the lock, so that the GIL comes back after the lock is gone
  std::unique_lock lock(sim.mutex);
  sim.log("hostsync");
  while (Gate* gate = gate_before(clock)) {
    const auto left = gate->patience - (std::chrono::steady_clock::now() - start);
    if (left.count() <= 0) {
      const std::string stream = gate->work.stream.name();
      lock.unlock();  // torch's errors may ask Python for a backtrace
      TORCH_CHECK(false, "the host waited for ", stream, ", whose gate nobody opened");
    }
    if (!gate->blocked_a_thread) {
      gate->blocked_a_thread = true;
      sim.gates_changed.notify_all();
    }
    sim.gates_changed.wait_for(lock, left);
  }
}

void synchronize_host(const Clock& clock) {
  stall_host(clock);
  std::lock_guard lock(sim.mutex);
  observe_finished(clock);
}

}  // namespace simdev
