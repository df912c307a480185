// Device memory: who has touched each block, and whether they were ordered.
#pragma once

#include <c10/core/Allocator.h>

#include "simulator.h"

namespace simdev {

constexpr unsigned char kPoison = 0xCD;  // fills memory whose content is not there yet

// The bytes [begin, end) of the block at `block`.
struct Region {
  const void* block;
  size_t begin;
  size_t end;
};

enum class Use { kRead, kWrite };

c10::Allocator* device_allocator();

// Call these with the lock held.
void note_access(Region region, Use use, Work work, const std::string& op);
void note_record_stream(const c10::DataPtr& memory, StreamKey stream);
Region region_at(const char* address, size_t size);  // its block is null if that is not device memory
int64_t device_bytes(int device);

}  // namespace simdev
