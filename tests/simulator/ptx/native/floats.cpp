// Float arithmetic.
#include "floats.h"

#include "lanes.h"

namespace {

u32 canonical(float x) { return x != x ? 0x7FFFFFFF : bit_cast<u32>(x); }

template <class F> void single_and_pair(const string& name, F) {
  auto pair = [](u64 a, u64 b) {
    auto half = [](u32 a, u32 b) { return canonical(F{}(bit_cast<float>(a), bit_cast<float>(b))); };
    return half(a, b) | u64(half(a >> 32, b >> 32)) << 32;
  };
  for (string rounding : {"", ".rn"})
    op(name + rounding + ".f32", F{}), op(name + rounding + ".f32x2", pair);
}

void singles() {
  moves<u32>(".f32"), comparisons<float>(".f32");
  op("setp.equ.f32", [](float a, float b) { return !(a < b || a > b); });
  op("setp.neu.f32", [](float a, float b) { return a != b; });
  op("setp.ltu.f32", [](float a, float b) { return !(a >= b); });
  op("setp.leu.f32", [](float a, float b) { return !(a > b); });
  op("setp.gtu.f32", [](float a, float b) { return !(a <= b); });
  op("setp.geu.f32", [](float a, float b) { return !(a < b); });
  op("setp.nan.f32", [](float a, float b) { return a != a || b != b; });
  op("setp.num.f32", [](float a, float b) { return a == a && b == b; });
  single_and_pair("add", [](float a, float b) { return a + b; });
  single_and_pair("sub", [](float a, float b) { return a - b; });
  single_and_pair("mul", [](float a, float b) { return a * b; });
  op("fma.rn.f32", [](float a, float b, float c) { return std::fma(a, b, c); });
  op("fma.rn.ftz.f32",
     [](float a, float b, float c) { return flush(std::fma(flush(a), flush(b), flush(c))); });
  op("fma.rn.f32x2", [](u64 a, u64 b, u64 c) {
    auto half = [](u32 a, u32 b, u32 c) {
      return canonical(std::fma(bit_cast<float>(a), bit_cast<float>(b), bit_cast<float>(c)));
    };
    return half(a, b, c) | u64(half(a >> 32, b >> 32, c >> 32)) << 32;
  });
  // PTX leaves these two's NaN unspecified. ptxas makes them additions, which give the usual one.
  op("neg.f32", [](float a) { return -a; });
  op("abs.f32", [](float a) { return std::fabs(a); });
  op("max.f32", [](float a, float b) { return greater(a, b); });
  op("min.f32", [](float a, float b) { return lesser(a, b); });
  op("div.rn.f32", [](float a, float b) { return a / b; });
  op("rcp.rn.f32", [](float a) { return 1 / a; });
  op("sqrt.rn.f32", [](float a) { return std::sqrt(a); });
  // A card's approximations are within a few units of the last place of these.
  op("div.full.f32", [](float a, float b) { return a / b; });
  op("ex2.approx.f32", [](float a) { return std::exp2(a); });
  op("ex2.approx.ftz.f32", [](float a) { return flush(std::exp2(flush(a))); });
  op("lg2.approx.f32", [](float a) { return std::log2(a); });
  op("rsqrt.approx.ftz.f32", [](float a) { return 1 / std::sqrt(flush(a)); });
  op("sqrt.approx.ftz.f32", [](float a) { return std::sqrt(flush(a)); });
}

template <class H, class F> void half_and_pair(const string& opcode, F) {
  op(opcode, [](u16 a, u16 b) { return H::narrow(F{}(H::widen(a), H::widen(b))); });
  op(opcode + "x2", [](u32 a, u32 b) {
    auto half = [](u16 a, u16 b) -> u32 { return H::narrow(F{}(H::widen(a), H::widen(b))); };
    return half(a, b) | half(a >> 16, b >> 16) << 16;
  });
}

template <class H> u32 fma_half(u16 a, u16 b, u16 c) {
  return H::narrow(fused(H::widen(a), H::widen(b), H::widen(c)));
}

template <class H> void halves(const string& t) {
  for (string r : {"", ".rn"}) {
    half_and_pair<H>("add" + r + t, [](float a, float b) { return fused(a, 1, b); });
    half_and_pair<H>("sub" + r + t, [](float a, float b) { return fused(a, 1, -b); });
    half_and_pair<H>("mul" + r + t, [](float a, float b) { return fused(a, b, -0.0); });
    op("add" + r + ".f32" + t, [](u16 a, float c) { return H::widen(a) + c; });
    op("sub" + r + ".f32" + t, [](u16 a, float c) { return H::widen(a) - c; });
  }
  op("neg" + t, [](u16 a) -> u16 { return a ^ 0x8000; });
  op("abs" + t, [](u16 a) -> u16 { return a & 0x7FFF; });
  op("neg" + t + "x2", [](u32 a) { return a ^ 0x80008000; });
  op("abs" + t + "x2", [](u32 a) { return a & 0x7FFF7FFF; });
  op("fma.rn" + t, [](u16 a, u16 b, u16 c) { return fma_half<H>(a, b, c); });
  op("fma.rn" + t + "x2", [](u32 a, u32 b, u32 c) {
    return fma_half<H>(a, b, c) | fma_half<H>(a >> 16, b >> 16, c >> 16) << 16;
  });
  op("fma.rn.f32" + t, [](u16 a, u16 b, float c) { return std::fma(H::widen(a), H::widen(b), c); });
}

}  // namespace

void define_floats() { singles(), halves<F16>(".f16"), halves<BF16>(".bf16"); }
