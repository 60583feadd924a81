// The vector operations that rows.h needs, in AVX2 with FMA and F16C.
#include <immintrin.h>

#define MEGATRON_EXT_LANES 8
#include "cpu/vector.h"

namespace megatron_ext::cpu {
namespace {

inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline Floats load(const BFloat16* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
}

inline Floats narrow(Floats values, float*) { return values; }
inline Shorts narrow(Floats values, Half*) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline Shorts narrow(Floats values, BFloat16*) {
  const __m256i words = __m256i(round_to_bfloat16(values));
  const __m128i low = _mm256_castsi256_si128(words), high = _mm256_extracti128_si256(words, 1);
  return Shorts(_mm_packus_epi32(low, high));
}

inline void stream(void* to, Floats values) { _mm256_stream_ps(static_cast<float*>(to), values); }
inline void stream(void* to, Shorts values) {
  _mm_stream_si128(static_cast<__m128i*>(to), __m128i(values));
}
inline void finish_streaming() { _mm_sfence(); }

inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

template <typename Combine>
inline float fold_lanes(Floats values, Combine combine) {
  values = combine(values, _mm256_permute2f128_ps(values, values, 1));
  values = combine(values, _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2)));
  return combine(values, _mm256_permute_ps(values, _MM_SHUFFLE(2, 3, 0, 1)))[0];
}
inline float largest_lane(Floats values) { return fold_lanes(values, maximum); }
inline float sum_of_lanes(Floats values) {
  return fold_lanes(values, [](Floats a, Floats b) { return a + b; });
}

inline Floats exp2(Floats x) { return exp2_by_exponent_field(x); }

}  // namespace
}  // namespace megatron_ext::cpu

#define MEGATRON_EXT_KERNEL softmax_avx2
#include "cpu/rows.h"
