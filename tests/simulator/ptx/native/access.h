// Checks every access: bounds and alignment are faults, races are hazards.
// A byte's stamp is the phase and the warp that last touched it.
#pragma once
#include <sys/mman.h>

#include <cstring>

#include "machine.h"

constexpr u32 IN_FLIGHT = ALL, SEVERAL = 63;

inline bool rivals(u32 stamp, u32 mine) { return (stamp ^ mine) - 1 < 63; }

inline void widen(Span& span, u64 start, u64 end) {
  span = span.end ? Span{std::min(span.start, start), std::max(span.end, end)} : Span{start, end};
}

inline Region& region_of(Launch& launch, u64 start, u64 end) {
  s64 nearest = INT64_MAX, size = 0;
  for (s64 n = 0; n < launch.region_count; n++) {
    Span whole = launch.regions[n].whole;
    if (whole.start <= start && end <= whole.end) return launch.regions[n];
    if (std::abs(s64(start - whole.start)) < std::abs(nearest))
      nearest = start - whole.start, size = whole.end - whole.start;
  }
  throw Fault("global access outside every argument: the lanes span bytes " +
              std::to_string(nearest) + " to " + std::to_string(nearest + s64(end - start)) +
              " of a storage of " + std::to_string(size));
}

inline Region& global_addresses(Warp& w, Instr& i, s64 slot, s64 offset, u32 mask, int size,
                                bool writes, u64* at) {
  u64 start = -1, last = 0, bits = 0;
  Plane &low = w[slot], &high = w[slot + 1];
  LANES(l) {
    u64 on = -u64(mask >> l & 1);
    at[l] = (low[l] | u64(high[l]) << 32) + offset;
    start = std::min(start, at[l] | ~on), last = std::max(last, at[l] & on), bits |= at[l] & on;
  }
  if (bits % size) throw Fault("misaligned global access");
  if (last + size < last) throw Fault("global access outside every argument");
  Region& region = region_of(w.block->launch, start, last + size);
  widen(writes ? region.written : region.read, start, last + size);
  if (!w.waited) {
    widen(writes ? region.written_early : region.read_early, start, last + size);
    i.hazards |= BEFORE_WAIT;
  }
  return region;
}

// Only writes are stamped. Blocks and warps run shuffled, so a read that races one comes second
// half of the time.
inline void check_writers(Warp& w, Instr& i, Region& region, u64 at, int size) {
  if (!region.writers) return;
  for (int n = 0; n < size; n++) {
    u32 stamp = region.writers[at - region.whole.start + n];
    if (stamp && stamp >> 6 < w.block->first_phase) i.hazards |= BLOCK_RACE;
    if (rivals(stamp, w.stamp())) i.hazards |= WARP_RACE;
  }
}

inline void write_global(Warp& w, Instr& i, Region& region, u64 at, const void* data, int size) {
  if (!region.writers) {
    void* pages = mmap(0, 4 * (region.whole.end - region.whole.start), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw Fault("no memory to track writes");
    region.writers = (u32*)pages;
  }
  if (memcmp((void*)at, data, size)) check_writers(w, i, region, at, size);
  std::fill_n(region.writers + (at - region.whole.start), size, w.stamp());
  memcpy((void*)at, data, size);
}

inline void shared_addresses(Warp& w, s64 slot, s64 offset, u32 mask, int size, u64* at) {
  LANES(l) at[l] = u32(w[slot][l] + offset);
  ACTIVE(l, mask) {
    if (at[l] % size) throw Fault("misaligned shared access");
    if (at[l] < SHARED_START || at[l] + size > w.block->shared.size())
      throw Fault("shared access out of bounds, at " + std::to_string(s64(at[l] - SHARED_START)));
  }
}

template <int SIZE> const u8* read_shared(Warp& w, Instr& i, u32 at) {
  u32 mine = w.stamp(), found = 0;
  u32* __restrict writers = &w.block->writers[at];
  u32* __restrict readers = &w.block->readers[at];
  for (int n = 0; n < SIZE; n++) {
    found |= rivals(writers[n], mine) * SHARED_RACE | !writers[n] * SHARED_UNWRITTEN |
             (writers[n] == IN_FLIGHT) * COPY_IN_FLIGHT;
    readers[n] = rivals(readers[n], mine) ? mine | SEVERAL : mine;
  }
  i.hazards |= found;
  return &w.block->shared[at];
}

// Warps may write the same value to one place: Triton does, for a tensor that they all hold.
inline void write_shared(Warp& w, Instr& i, u32 at, const void* data, int size, u32 stamp) {
  Block& block = *w.block;
  u32 mine = w.stamp(), raced = 0, in_flight = 0;
  for (int n = 0; n < size; n++) {
    raced |= rivals(block.readers[at + n], mine) | rivals(block.writers[at + n], mine);
    in_flight |= block.writers[at + n] == IN_FLIGHT;
    block.writers[at + n] = stamp;
  }
  if (raced && memcmp(&block.shared[at], data, size)) i.hazards |= SHARED_RACE;
  if (in_flight && stamp != IN_FLIGHT) i.hazards |= COPY_IN_FLIGHT;
  memcpy(&block.shared[at], data, size);
}
