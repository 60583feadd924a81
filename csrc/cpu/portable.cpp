// The vector operations that rows.h needs, without intrinsics. They become SSE2 or NEON.
#define MEGATRON_EXT_LANES 4
#include "cpu/vector.h"

namespace megatron_ext::cpu {
namespace {

constexpr uint32_t kExponentShift = (127 - 15) << 23;  // fp32's bias less fp16's

inline Words widen(const void* from) { return __builtin_convertvector(read<Shorts>(from), Words); }

inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats load(const BFloat16* from) { return Floats(widen(from) << 16); }
inline Floats load(const Half* from) {
  const Words half = widen(from), magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + kExponentShift;
  const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (half & 0x8000) << 16);
}

inline Floats narrow(Floats values, float*) { return values; }
inline Shorts narrow(Floats values, BFloat16*) {
  return __builtin_convertvector(round_to_bfloat16(values), Shorts);
}
inline Shorts narrow(Floats values, Half*) {
  const Words bits = Words(values) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  const Words normal = (bits - kExponentShift + 0x0fff + ((bits >> 13) & 1)) >> 13;
  // Floats just above 0.5 lie 2^-24 apart, as subnormal halves do, so the addition rounds.
  const Words subnormal = Words(magnitude + 0.5f) - Words(broadcast(0.5f));
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words infinite_or_nan = 0x7c00 | (Words(bits > 0x7f800000) & 0x0200);
  const Words half = magnitude < 0x1p16f ? finite : infinite_or_nan;
  return __builtin_convertvector(half | ((Words(values) >> 16) & 0x8000), Shorts);
}

template <typename Vector>
inline void stream(void* to, Vector values) {
  std::memcpy(to, &values, sizeof values);
}
inline void finish_streaming() {}

inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
inline float largest_lane(Floats v) {
  const Floats pairs = maximum(v, Floats{v[2], v[3], v[0], v[1]});
  return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
}
inline float sum_of_lanes(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }

inline Floats exp2(Floats x) { return exp2_by_exponent_field(x); }

}  // namespace
}  // namespace megatron_ext::cpu

#define MEGATRON_EXT_KERNEL softmax_portable
#include "cpu/rows.h"
