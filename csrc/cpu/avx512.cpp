// The vector operations that rows.h needs, in AVX-512F.
#include <immintrin.h>

#define MEGATRON_EXT_LANES 16
#include "cpu/vector.h"

namespace megatron_ext::cpu {
namespace {

inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
inline Floats load(const BFloat16* from) {
  return Floats(Words(_mm512_cvtepu16_epi32(read<__m256i>(from))) << 16);
}

inline Floats narrow(Floats values, float*) { return values; }
inline Shorts narrow(Floats values, Half*) {
  return Shorts(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline Shorts narrow(Floats values, BFloat16*) {
  return Shorts(_mm512_cvtepi32_epi16(__m512i(round_to_bfloat16(values))));
}

inline void stream(void* to, Floats values) { _mm512_stream_ps(static_cast<float*>(to), values); }
inline void stream(void* to, Shorts values) {
  _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(values));
}
inline void finish_streaming() { _mm_sfence(); }

inline Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline float largest_lane(Floats values) { return _mm512_reduce_max_ps(values); }
inline float sum_of_lanes(Floats values) { return _mm512_reduce_add_ps(values); }

inline Floats exp2(Floats x) {
  x = _mm512_max_ps(broadcast(-200.0f), x);  // in this order, a NaN passes through
  const Floats whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_scalef_ps(exp2_near_zero(x - whole), whole);
}

}  // namespace
}  // namespace megatron_ext::cpu

#define MEGATRON_EXT_KERNEL softmax_avx512
#include "cpu/rows.h"
