// What __init__.py calls, through ctypes. Tables go as lines of text, with tabs between the columns.
#include <sstream>

#include "blocks.h"

using namespace emulator;

namespace {

const char *keep(std::string text) {
  static thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

template <class Table>
const char *as_text(const Table &table) {
  Lock lock;
  std::ostringstream text;
  for (auto &[key, value] : table) text << key << '\t' << value << '\n';
  return keep(text.str());
}

int (*add_nixl_range)(void *, uintptr_t, size_t, uint64_t);

int add_short_nixl_range(void *list, uintptr_t address, size_t size, uint64_t device) {
  return add_nixl_range(list, address, std::min<size_t>(size, 4096), device);
}

auto &gates = *new std::vector<Hold>;

}  // namespace

extern "C" {

long emulator_shortened_nixl_ranges(decltype(add_nixl_range) add) {
  add_nixl_range = add;
  return reinterpret_cast<long>(add_short_nixl_range);
}

const char *emulator_counts() { return as_text(process.counts); }
const char *emulator_contexts() { return as_text(process.contexts); }
const char *emulator_stand_ins() { return as_text(process.stand_ins); }
long emulator_host_waits() { return this_thread.host_waits; }
long emulator_started() { return process.started_in != 0; }

const char *emulator_take_races() {
  Lock lock;
  std::string text;
  for (const std::string &race : process.races) text += race + '\n';
  process.races.clear();
  return keep(text);
}

long emulator_device_bytes(long device) {
  Lock lock;
  return allocated_bytes(device);
}

long emulator_pinned_bytes() {
  Lock lock;
  long total = 0;
  for (auto &[_, block] : blocks)
    if (!block.on_device()) total += block.size;
  return total;
}

void emulator_fail(cudaError_t error) {
  Lock lock;
  process.fault = error;
  process.changed.notify_all();
}

void emulator_refuse(const char *call, cudaError_t error, int times) {
  Lock lock;
  process.refusals[call] = {error, times};
}

long emulator_close_gate(cudaStream_t stream, int device, double patience) {
  Lock lock;
  gates.push_back(hold_until(use_stream(stream, device), now() + patience));
  return gates.size() - 1;
}

// Returns false if its patience had run out.
long emulator_open_gate(long gate) {
  Lock lock;
  bool in_time = *gates.at(gate) == 0 || *gates.at(gate) > now();
  release(gates.at(gate));
  return in_time;
}
}
