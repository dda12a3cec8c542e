// Runs a launch: blocks one after another, and a block's warps in turn from barrier to barrier.
#include <sys/mman.h>

#include <cstring>
#include <random>
#include <unordered_map>

#include "machine.h"

namespace {

// A block that waits for another would spin for ever here.
constexpr s64 MOST_STEPS = 1 << 28;
// The first slots, in the order of parse.py's SPECIAL.
enum Special { TID_X = 0, LANE = 2, CTAID_X = 4 };

std::unordered_map<string, std::pair<Handler, Kind>> opcodes;

// Lanes that diverge run lowest address first, and join when they reach the same instruction.
// A path that needs the whole warp waits for the others.
Warp::Path take_path(Warp& w, Instr* code) {
  auto& paths = w.paths;
  std::sort(paths.begin(), paths.end(), [](auto a, auto b) { return a.pc < b.pc; });
  for (size_t n = paths.size() - 1; n > 0; n--)
    if (paths[n].pc == paths[n - 1].pc)
      paths[n - 1].mask |= paths[n].mask, paths.erase(paths.begin() + n);
  for (auto path = paths.begin(); path != paths.end(); ++path) {
    s64 kind = code[path->pc].kind;
    if (path->mask == ALL || (kind != WHOLE_WARP && kind != BARRIER)) {
      Warp::Path taken = *path;
      paths.erase(path);
      return taken;
    }
  }
  w.block->launch.failed_at = paths[0].pc;
  throw Fault("only some lanes reach an instruction that needs the whole warp");
}

// Returns the barrier that the warp stopped at, or null once it has finished.
Instr* advance(Warp& w, s64& steps) {
  Launch& launch = w.block->launch;
  while (!w.paths.empty()) {
    auto [pc, mask] = take_path(w, launch.code);
    do {
      Instr& i = launch.code[launch.failed_at = pc++];
      u32 active = mask;
      if (i.guard >= 0) {
        u32 set = 0;
        Plane& guard = w[i.guard];
        LANES(l) set |= u32(guard[l] != 0) << l;
        active &= i.negated ? ~set : set;
      }
      i.executed++;
      if (!active) continue;
      if (i.kind == BRANCH) {
        if (++steps > MOST_STEPS) throw Fault("a loop does not end");
        if (active == mask)
          pc = i.slot[0];
        else
          w.paths.push_back({u32(i.slot[0]), active}), mask &= ~active;
      } else if (i.kind == EXIT) {
        mask &= ~active;
      } else {
        if (i.kind != PLAIN && active != ALL) throw Fault("only some lanes execute it");
        i.run(w, i, active);
        if (i.kind == BARRIER) return w.paths.push_back({pc, mask}), &i;
      }
    } while (mask == ALL);
    if (mask) w.paths.push_back({pc, mask});
  }
  return nullptr;
}

void run_block(Block& block, std::vector<Warp>& warps, const u32* id, std::mt19937& random) {
  std::fill(block.shared.begin(), block.shared.end(), 0xFF);  // NaN in every float type
  std::fill(block.writers.begin(), block.writers.end(), 0);
  block.first_phase = block.phase + 1;
  for (Warp& w : warps) {
    for (int axis = 0; axis < 3; axis++) LANES(l) w[CTAID_X + 2 * axis][l] = id[axis];
    w.paths = {{0, ALL}}, w.copies.clear(), w.groups.clear(), w.waited = false;
  }
  s64 steps = 0;
  for (Instr* barrier = block.launch.code; barrier;) {
    if (++block.phase >> 25) throw Fault("too many barriers to track");
    std::shuffle(warps.begin(), warps.end(), random);
    barrier = nullptr;
    for (Warp& w : warps)
      if (Instr* reached = advance(w, steps)) {
        if (barrier && barrier != reached) throw Fault("warps wait at different barriers");
        barrier = reached;
      }
  }
  block.launch.never_waited +=
      std::any_of(warps.begin(), warps.end(), [](Warp& w) { return !w.waited; });
}

void run_blocks(Launch& launch) {
  size_t bytes = SHARED_START + launch.shared_bytes;
  Block block{launch, std::vector<u8>(bytes), std::vector<u32>(bytes), std::vector<u32>(bytes)};
  thread_local std::vector<Plane> planes;
  planes.resize(std::max<size_t>(planes.size(), launch.warps * launch.slots));
  memset(planes.data(), 0xFF, launch.warps * launch.slots * sizeof(Plane));
  std::vector<Warp> warps;
  for (u32 n = 0; n < launch.warps; n++) {
    Warp& w = warps.emplace_back(Warp{&block, &planes[n * launch.slots], n});
    for (s64 slot = 0; slot < 2 * launch.constant_count; slot++)
      LANES(l) w[slot][l] = launch.constants[slot / 2] >> slot % 2 * 32;
    LANES(l) w[TID_X][l] = 32 * n + l, w[LANE][l] = l;
  }
  std::mt19937 random(launch.seed);
  for (s64 n = 0; n < launch.block_count; n++)
    run_block(block, warps, launch.blocks + 3 * n, random);
}

void define_control() {
  define("bra", nullptr, BRANCH), define("bra.uni", nullptr, BRANCH), define("ret", nullptr, EXIT);
  define(
      "bar.sync",
      [](Warp& w, Instr& i, u32) {
        if (i.count != 1 || w[i.slot[0]][0]) throw Fault("named barriers are not supported");
      },
      BARRIER);
  define("griddepcontrol.wait", [](Warp& w, Instr&, u32) { w.waited = true; }, WHOLE_WARP);
  define("griddepcontrol.launch_dependents",
         [](Warp& w, Instr&, u32) { w.block->launch.signalled_early += !w.waited; });
}

}  // namespace

void define(const string& opcode, Handler run, Kind kind) { opcodes[opcode] = {run, kind}; }

extern "C" bool decode(const char* opcode, Instr* i) {
  if (opcodes.empty()) {
    define_control(), define_integers(), define_floats(), define_conversions();
    define_collectives(), define_memory();
  }
  auto found = opcodes.find(opcode);
  if (found != opcodes.end()) i->run = found->second.first, i->kind = found->second.second;
  return found != opcodes.end();
}

extern "C" void run(Launch* launch) {
  try {
    run_blocks(*launch);
  } catch (const Fault& fault) {
    strncpy(launch->error, fault.what(), sizeof launch->error - 1);
  }
  for (Region* r = launch->regions; r < launch->regions + launch->region_count; r++)
    if (r->writers) munmap(r->writers, 4 * (r->whole.end - r->whole.start));
}
