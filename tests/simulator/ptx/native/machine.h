// The state of a launch. The structs above `Warp` are mirrored in ../engine.py.
#pragma once
#include <algorithm>
#include <bit>
#include <cstdint>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using std::bit_cast;
using std::string;

constexpr u32 ALL = ~0u, SHARED_START = 1024;  // a card reserves the first KiB
#define LANES(l) for (int l = 0; l < 32; l++)
#define ACTIVE(l, mask) \
  for (u32 rest = mask, l; rest && (l = std::countr_zero(rest), true); rest &= rest - 1)

// Each is legal to execute, but what it gives depends on timing.
enum Hazard {
  SHARED_RACE = 1,
  SHARED_UNWRITTEN = 2,
  COPY_IN_FLIGHT = 4,
  WARP_RACE = 8,
  BLOCK_RACE = 16,
  BEFORE_WAIT = 32
};
enum Kind { PLAIN, WHOLE_WARP, BRANCH, BARRIER, EXIT };

struct Warp;
struct Instr;
using Handler = void (*)(Warp&, Instr&, u32 mask);

struct Instr {
  Handler run;
  s64 kind, guard, negated, count, offset[2], slot[16];
  s64 executed, hazards;
};

struct Span {
  u64 start, end;
};

// A tensor's storage, and the parts of it that the launch touched.
struct Region {
  Span whole, read, written, read_early, written_early;
  u32* writers;
};

struct Launch {
  Instr* code;
  u64* constants;  // values of the first slots, two slots each
  u32* blocks;     // x, y, z of each block to run, in order
  Region* regions;
  s64 constant_count, block_count, region_count, slots, warps, shared_bytes, seed;
  s64 never_waited, signalled_early, failed_at;
  char error[256];
};

// A register of up to 32 bits, across a warp. A 64-bit one is two planes, the low half first.
struct alignas(64) Plane {
  u32 lane[32];
  u32& operator[](int l) { return lane[l]; }
};

struct Copy {
  u32 to, size;
  u8 data[16];
};

struct Block {
  Launch& launch;
  std::vector<u8> shared;
  std::vector<u32> writers, readers;  // a stamp for each byte of shared memory
  u32 phase = 0, first_phase = 0;     // a phase ends at each barrier
};

struct Warp {
  struct Path {
    u32 pc, mask;
  };
  Block* block;
  Plane* planes;
  u32 index;
  std::vector<Path> paths;  // more than one while lanes diverge
  std::vector<Copy> copies;
  std::deque<std::vector<Copy>> groups;
  bool waited;
  Plane& operator[](s64 slot) { return planes[slot]; }
  u32 stamp() const { return block->phase << 6 | index; }
};

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Instructions are found by their whole spelling, so no modifier can be ignored by accident.
void define(const string& opcode, Handler, Kind = PLAIN);
void define_integers();
void define_floats();
void define_conversions();
void define_collectives();
void define_memory();

inline void assign(Plane& to, const Plane& from, u32 mask) {
  if (mask == ALL)
    to = from;
  else
    LANES(l) to[l] = mask >> l & 1 ? from.lane[l] : to[l];
}
