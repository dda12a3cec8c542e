// Instructions that a warp's lanes execute together: shuffles, votes, reductions and mma.
#include "floats.h"

namespace {

void need_all_lanes(Warp& w, Instr& i) {
  if (w[i.slot[i.count - 1]][0] != ALL) throw Fault("a member mask of some lanes is not supported");
}

enum Mode { UP, DOWN, BFLY, IDX };

template <Mode MODE> void shuffle(Warp& w, Instr& i, u32) {
  need_all_lanes(w, i);
  if (i.count != 5) throw Fault("unknown number of operands");
  Plane result, &a = w[i.slot[1]], &b = w[i.slot[2]], &c = w[i.slot[3]];
  LANES(l) {
    int by = b[l] & 31, segment = c[l] >> 8 & 31, limit = (l & segment) | (c[l] & 31 & ~segment);
    int from = MODE == UP     ? l - by
               : MODE == DOWN ? l + by
               : MODE == BFLY ? l ^ by
                              : (l & segment) | (by & ~segment);
    result[l] = a[(MODE == UP ? from >= limit : from <= limit) ? from : l];
  }
  w[i.slot[0]] = result;
}

template <class T, class F> void reduction(const string& opcode, F) {
  define(
      opcode,
      [](Warp& w, Instr& i, u32) {
        need_all_lanes(w, i);
        T total = w[i.slot[1]][0];
        for (int l = 1; l < 32; l++) total = F{}(total, T(w[i.slot[1]][l]));
        LANES(l) w[i.slot[0]][l] = total;
      },
      WHOLE_WARP);
}

template <class T> void reductions(const string& t) {
  reduction<T>("redux.sync.add" + t, [](T a, T b) { return a + b; });
  reduction<T>("redux.sync.min" + t, [](T a, T b) { return std::min(a, b); });
  reduction<T>("redux.sync.max" + t, [](T a, T b) { return std::max(a, b); });
}

void ballot(Warp& w, Instr& i, u32) {
  need_all_lanes(w, i);
  u32 votes = 0;
  LANES(l) votes |= u32(w[i.slot[1]][l] != 0) << l;
  LANES(l) w[i.slot[0]][l] = votes;
}

struct TF32 {
  static float widen(u32 bits) { return bit_cast<float>(bits & ~0x1FFFu); }
};
struct S8 {
  static float widen(s8 bits) { return bits; }
};

// m16n8, with PER values in each register and HALVES registers of B. Lane 4 g + t holds rows g and
// g + 8 of A and D, column g of B, and the t-th run of PER along k in each half.
// The sum is exact before its one rounding; a card's is a little less so.
template <class T, int PER, int HALVES> void mma(Warp& w, Instr& i, u32) {
  using Row = double __attribute__((vector_size(64)));
  constexpr bool INTEGER = std::is_same_v<T, S8>;
  s64 *d = i.slot, *a = d + 4, *b = a + 2 * HALVES, *c = b + HALVES;
  double left[2 * HALVES][PER][32];
  Row right[HALVES][PER][4], total[16];
  for (int e = 0; e < PER; e++) {
    for (int r = 0; r < 2 * HALVES; r++)
      LANES(l) left[r][e][l] = T::widen(w[a[r]][l] >> 32 / PER * e);
    for (int r = 0; r < HALVES; r++)
      LANES(l) right[r][e][l % 4][l / 4] = T::widen(w[b[r]][l] >> 32 / PER * e);
  }
  for (int r = 0; r < 4; r++) LANES(l) {
      u32 bits = w[c[r]][l];
      total[r / 2 * 8 + l / 4][l % 4 * 2 + r % 2] =
          INTEGER ? double(s32(bits)) : bit_cast<float>(bits);
    }
  for (int h = 0; h < HALVES; h++)
    for (int e = 0; e < PER; e++)
      for (int t = 0; t < 4; t++)
#pragma GCC unroll 16
        for (int m = 0; m < 16; m++)
          total[m] += left[2 * h + m / 8][e][m % 8 * 4 + t] * right[h][e][t];
  for (int r = 0; r < 4; r++) LANES(l) {
      double sum = total[r / 2 * 8 + l / 4][l % 4 * 2 + r % 2];
      w[d[r]][l] = INTEGER ? u32(s64(sum)) : sum != sum ? 0x7FFFFFFF : bit_cast<u32>(float(sum));
    }
}

}  // namespace

void define_collectives() {
  auto whole = [](const string& opcode, Handler run) { define(opcode, run, WHOLE_WARP); };
  whole("shfl.sync.up.b32", shuffle<UP>), whole("shfl.sync.down.b32", shuffle<DOWN>);
  whole("shfl.sync.bfly.b32", shuffle<BFLY>), whole("shfl.sync.idx.b32", shuffle<IDX>);
  whole("vote.sync.ballot.b32", ballot);
  whole("bar.warp.sync", [](Warp& w, Instr& i, u32) { need_all_lanes(w, i); });
  reductions<u32>(".u32"), reductions<s32>(".s32");
  reduction<u32>("redux.sync.and.b32", [](u32 a, u32 b) { return a & b; });
  reduction<u32>("redux.sync.or.b32", [](u32 a, u32 b) { return a | b; });
  reduction<u32>("redux.sync.xor.b32", [](u32 a, u32 b) { return a ^ b; });
  string start = "mma.sync.aligned.m16n8";
  whole(start + "k16.row.col.f32.bf16.bf16.f32", mma<BF16, 2, 2>);
  whole(start + "k16.row.col.f32.f16.f16.f32", mma<F16, 2, 2>);
  whole(start + "k8.row.col.f32.tf32.tf32.f32", mma<TF32, 1, 2>);
  whole(start + "k32.row.col.f32.e4m3.e4m3.f32", mma<E4M3, 4, 2>);
  // Saturation is left out: it needs sums past 2**31.
  whole(start + "k32.row.col.satfinite.s32.s8.s8.s32", mma<S8, 4, 2>);
}
