// Loads, stores, atomics and asynchronous copies.
#include "access.h"

namespace {

template <class T> void put(Warp& w, s64 slot, int l, T value) {
  w[slot][l] = value;
  if constexpr (sizeof(T) == 8) w[slot + 1][l] = value >> 32;
}

template <class T> T get(Warp& w, s64 slot, int l) {
  if constexpr (sizeof(T) == 8)
    return w[slot][l] | u64(w[slot + 1][l]) << 32;
  else
    return w[slot][l];
}

template <class T, int N> void load_global(Warp& w, Instr& i, u32 mask) {
  u64 at[32];
  Region& region = global_addresses(w, i, i.slot[N], i.offset[0], mask, N * sizeof(T), false, at);
  if (region.writers) ACTIVE(l, mask) check_writers(w, i, region, at[l], N * sizeof(T));
  for (int n = 0; n < N; n++) {
    s64 slot = i.slot[n];
    ACTIVE(l, mask) put(w, slot, l, ((T*)at[l])[n]);
  }
}

template <class T, int N> void store_global(Warp& w, Instr& i, u32 mask) {
  u64 at[32];
  Region& region = global_addresses(w, i, i.slot[0], i.offset[0], mask, N * sizeof(T), true, at);
  ACTIVE(l, mask) {
    T values[N];
    for (int n = 0; n < N; n++) values[n] = get<T>(w, i.slot[1 + n], l);
    write_global(w, i, region, at[l], values, sizeof values);
  }
}

template <class T, int N> void load_shared(Warp& w, Instr& i, u32 mask) {
  u64 at[32];
  shared_addresses(w, i.slot[N], i.offset[0], mask, N * sizeof(T), at);
  ACTIVE(l, mask) {
    auto values = (const T*)read_shared<N * sizeof(T)>(w, i, at[l]);
    for (int n = 0; n < N; n++) put(w, i.slot[n], l, values[n]);
  }
}

template <class T, int N> void store_shared(Warp& w, Instr& i, u32 mask) {
  u64 at[32];
  shared_addresses(w, i.slot[0], i.offset[0], mask, N * sizeof(T), at);
  ACTIVE(l, mask) {
    T values[N];
    for (int n = 0; n < N; n++) values[n] = get<T>(w, i.slot[1 + n], l);
    write_shared(w, i, at[l], values, sizeof values, w.stamp());
  }
}

template <class T, int N> void vectors(const string& t) {
  string shape = (N > 1 ? ".v" + std::to_string(N) : "") + t;
  for (string how : {"", ".nc", ".ca", ".cg"}) define("ld.global" + how + shape, load_global<T, N>);
  define("st.global" + shape, store_global<T, N>);
  for (string space : {".shared", ".shared::cta"}) {
    define("ld" + space + shape, load_shared<T, N>);
    define("st" + space + shape, store_shared<T, N>);
  }
}

template <class T> void accesses(const string& t) {
  vectors<T, 1>(t), vectors<T, 2>(t), vectors<T, 4>(t);
  if constexpr (sizeof(T) == 4) vectors<T, 8>(t);
}

// Lanes 8 n to 8 n + 7 address matrix n's rows, and lane 4 g + t holds pair t of row g.
template <int N, bool TRANSPOSED> void load_matrices(Warp& w, Instr& i, u32) {
  u64 at[32];
  shared_addresses(w, i.slot[N], i.offset[0], ALL >> (32 - 8 * N), 16, at);
  for (int n = 0; n < N; n++) {
    u16 m[8][8];
    for (int row = 0; row < 8; row++) memcpy(m[row], read_shared<16>(w, i, at[8 * n + row]), 16);
    Plane& to = w[i.slot[n]];
    LANES(l) {
      int g = l / 4, t = l % 4 * 2;
      to[l] = TRANSPOSED ? m[t][g] | m[t + 1][g] << 16 : m[g][t] | m[g][t + 1] << 16;
    }
  }
}

template <int N, bool TRANSPOSED> void store_matrices(Warp& w, Instr& i, u32) {
  u64 at[32];
  shared_addresses(w, i.slot[0], i.offset[0], ALL >> (32 - 8 * N), 16, at);
  for (int n = 0; n < N; n++) {
    u16 m[8][8];
    LANES(l)
    for (int e = 0; e < 2; e++) {
      int g = l / 4, t = l % 4 * 2 + e;
      (TRANSPOSED ? m[t][g] : m[g][t]) = w[i.slot[1 + n]][l] >> 16 * e;
    }
    for (int row = 0; row < 8; row++) write_shared(w, i, at[8 * n + row], m[row], 16, w.stamp());
  }
}

template <int N> void matrices() {
  string shape = "matrix.sync.aligned.m8n8.x" + std::to_string(N);
  define("ld" + shape + ".shared.b16", load_matrices<N, false>, WHOLE_WARP);
  define("ld" + shape + ".trans.shared.b16", load_matrices<N, true>, WHOLE_WARP);
  define("st" + shape + ".shared.b16", store_matrices<N, false>, WHOLE_WARP);
  define("st" + shape + ".trans.shared.b16", store_matrices<N, true>, WHOLE_WARP);
}

// The target turns to poison at once, and gets its data only at the wait: both are what a card may
// do.
void copy_async(Warp& w, Instr& i, u32 mask) {
  u64 to[32], from[32];
  u32 size = w[i.slot[2]][0], reading = 0;
  Plane& filled = w[i.slot[i.count - 1]];
  ACTIVE(l, mask) reading |= u32(filled[l] > 0) << l;
  shared_addresses(w, i.slot[0], i.offset[0], mask, size, to);
  if (reading) {
    Region& region = global_addresses(w, i, i.slot[1], i.offset[1], reading, size, false, from);
    ACTIVE(l, reading) check_writers(w, i, region, from[l], size);
  }
  const u64 poison[] = {~0ull, ~0ull};
  ACTIVE(l, mask) {
    if (filled[l] > size) throw Fault("a copy's source is larger than the copy");
    Copy copy{u32(to[l]), size, {}};
    if (filled[l]) memcpy(copy.data, (void*)from[l], filled[l]);
    write_shared(w, i, copy.to, poison, size, IN_FLIGHT);
    w.copies.push_back(copy);
  }
}

void commit(Warp& w, Instr&, u32) {
  w.groups.push_back(std::move(w.copies));
  w.copies.clear();
}

void wait_for_groups(Warp& w, Instr& i, u32) {
  for (; w.groups.size() > w[i.slot[0]][0]; w.groups.pop_front())
    for (Copy& copy : w.groups.front()) {
      memcpy(&w.block->shared[copy.to], copy.data, copy.size);
      std::fill_n(&w.block->writers[copy.to], copy.size, w.stamp());
    }
}

void prefetch(Warp& w, Instr& i, u32 mask) {
  ACTIVE(l, mask) {
    u64 at = get<u64>(w, i.slot[0], l) + i.offset[0], size = w[i.slot[1]][l];
    if ((at | size) % 16) throw Fault("misaligned prefetch");
    region_of(w.block->launch, at, at + size);
  }
}

template <class T, bool SHARED, class F> void atomic(Warp& w, Instr& i, u32 mask) {
  u64 at[32];
  if (SHARED)
    shared_addresses(w, i.slot[1], i.offset[0], mask, 4, at);
  else
    global_addresses(w, i, i.slot[1], i.offset[0], mask, 4, true, at);
  ACTIVE(l, mask) {
    if (SHARED && !w.block->writers[at[l]]) i.hazards |= SHARED_UNWRITTEN;
    if (SHARED &&
        (rivals(w.block->writers[at[l]], w.stamp()) || rivals(w.block->readers[at[l]], w.stamp())))
      i.hazards |= SHARED_RACE;
    T* place = SHARED ? (T*)&w.block->shared[at[l]] : (T*)at[l];
    T old = *place;
    *place = F{}(old, bit_cast<T>(w[i.slot[2]][l]));
    w[i.slot[0]][l] = bit_cast<u32>(old);
  }
}

// Triton and LLVM spell the same modifiers in different orders.
template <class T, class F> void atomics(const string& what, F) {
  define("atom.shared" + what, atomic<T, true, F>);
  for (string order : {".relaxed", ".acq_rel"})
    for (string scope : {".cta", ".gpu", ".sys"}) {
      define("atom.global" + scope + order + what, atomic<T, false, F>);
      define("atom" + order + scope + ".global" + what, atomic<T, false, F>);
      define("atom" + order + scope + ".shared" + what, atomic<T, true, F>);
    }
}

}  // namespace

void define_memory() {
  accesses<u8>(".b8"), accesses<u16>(".b16"), accesses<u32>(".b32"), accesses<u64>(".b64");
  accesses<s8>(".s8"), accesses<s16>(".s16"), accesses<s32>(".s32");
  matrices<1>(), matrices<2>(), matrices<4>();
  define("cp.async.ca.shared.global", copy_async), define("cp.async.cg.shared.global", copy_async);
  define("cp.async.commit_group", commit, WHOLE_WARP);
  define("cp.async.wait_group", wait_for_groups, WHOLE_WARP);
  define("cp.async.bulk.prefetch.L2.global", prefetch);
  atomics<u32>(".add.u32", [](u32 a, u32 b) { return a + b; });
  atomics<s32>(".add.s32", [](s32 a, s32 b) { return a + b; });
  atomics<s32>(".max.s32", [](s32 a, s32 b) { return std::max(a, b); });
  atomics<float>(".add.f32", [](float a, float b) { return a + b; });
}
