// Defines an instruction that works on each lane alone. A lambda's types say how operands are read.
#pragma once
#include <utility>

#include "machine.h"

template <class T> T get(Plane* from, int l) {
  if constexpr (sizeof(T) == 8)
    return bit_cast<T>(from[0][l] | u64(from[1][l]) << 32);
  else if constexpr (std::is_same_v<T, float>)
    return bit_cast<float>(from[0][l]);
  else
    return T(from[0][l]);
}

template <class T> void put(Plane* to, int l, T value) {
  if constexpr (sizeof(T) == 8)
    to[0][l] = bit_cast<u64>(value), to[1][l] = bit_cast<u64>(value) >> 32;
  else if constexpr (std::is_same_v<T, float>)  // a card has one NaN, and it is positive
    to[0][l] = value != value ? 0x7FFFFFFF : bit_cast<u32>(value);
  else
    to[0][l] = value;
}

template <class F, class R, class... A, size_t... N>
[[gnu::flatten]] void apply(Warp& w, Instr& i, u32 mask, R (F::*)(A...) const,
                            std::index_sequence<N...>) {
  if (i.count != 1 + sizeof...(A)) throw Fault("unknown number of operands");
  Plane result[2], *from[] = {&w[i.slot[1 + N]]...};
  LANES(l) put<R>(result, l, F{}(get<A>(from[N], l)...));
  assign(w[i.slot[0]], result[0], mask);
  if (sizeof(R) == 8) assign(w[i.slot[0] + 1], result[1], mask);
}

template <class F, class R, class... A> auto indices(R (F::*)(A...) const) {
  return std::index_sequence_for<A...>{};
}

template <class F> void op(const string& opcode, F) {
  define(opcode, [](Warp& w, Instr& i, u32 mask) {
    apply(w, i, mask, &F::operator(), indices(&F::operator()));
  });
}

template <class T> void comparisons(const string& t) {
  op("setp.eq" + t, [](T a, T b) { return a == b; });
  op("setp.ne" + t, [](T a, T b) { return a < b || a > b; });
  op("setp.lt" + t, [](T a, T b) { return a < b; });
  op("setp.le" + t, [](T a, T b) { return a <= b; });
  op("setp.gt" + t, [](T a, T b) { return a > b; });
  op("setp.ge" + t, [](T a, T b) { return a >= b; });
}

template <class T> void moves(const string& t) {
  op("mov" + t, [](T a) { return a; });
  op("ld.param" + t, [](T a) { return a; });
  op("selp" + t, [](T a, T b, bool p) { return p ? a : b; });
}
