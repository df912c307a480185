// Pinned host memory, and the asynchronous copies that are in flight to and from it.
//
// The host's own loads and stores cannot be intercepted, so they are judged by their effects. The target
// of a copy to the host holds poison until the host has seen the copy finish, and bytes that change under
// a copy in either direction are reported when it finishes.
#pragma once

#include <c10/core/Allocator.h>

#include "simulator.h"

namespace simdev {

enum class Direction { kToDevice, kToHost };

struct Transfer {
  char* host_address;
  size_t size;
  Direction direction;
  Work work;
};

struct PinnedUsage {
  int64_t current = 0;
  int64_t peak = 0;
};

c10::Allocator* pinned_allocator();

// Use these with the lock held.
inline PinnedUsage pinned_usage;
void register_as_pinned(char* address, size_t size);  // for good, and outside `pinned_usage`
bool is_pinned(const void* address);
void make_way_for(const Transfer& transfer);    // before its bytes are copied
void keep_in_flight(const Transfer& transfer);  // after its bytes are copied
void land_finished_transfers();

}  // namespace simdev
