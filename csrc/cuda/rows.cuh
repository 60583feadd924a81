// The softmax of one row's visible keys, computed by a team.
//
// A thread takes every size()-th pack, and one loose element if there is one for it. Backward,
// with probabilities p and their gradient g: d scores = scale * p * (g - sum(p * g)).
#pragma once

#include "cuda/packs.cuh"
#include "cuda/teams.cuh"

namespace megatron_ext::cuda {

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float exp_below(float value, float peak) {
  return exp2f((value - peak) * kLog2E);
}

// Never fused into the subtraction that follows: the largest score less the max must be exactly 0.
__device__ __forceinline__ float scaled(float score, float scale) {
  return __fmul_rn(score, scale);
}

template <typename T>
__device__ __forceinline__ Floats<T> scale_and_track_peak(Pack pack, float scale, float& peak) {
  Floats<T> values = unpack<T>(pack);
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    values.at[i] = scaled(values.at[i], scale);
    peak = fmaxf(peak, values.at[i]);
  }
  return values;
}

// Replaces the values by their exponentials, and returns the sum of those.
template <typename T>
__device__ __forceinline__ float exponentiate(Floats<T>& values, float peak) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) sum += values.at[i] = exp_below(values.at[i], peak);
  return sum;
}

template <typename T>
__device__ __forceinline__ float dot(Pack p_pack, Pack g_pack) {
  const Floats<T> p = unpack<T>(p_pack), g = unpack<T>(g_pack);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) sum += p.at[i] * g.at[i];
  return sum;
}

__device__ __forceinline__ float score_gradient(float p, float g, float mean, float scale) {
  return (g - mean) * p * scale;
}

template <typename T>
__device__ __forceinline__ Pack score_gradients(Pack p_pack, Pack g_pack, float mean, float scale) {
  const Floats<T> p = unpack<T>(p_pack), g = unpack<T>(g_pack);
  return make_pack<T>([&](int i) { return score_gradient(p.at[i], g.at[i], mean, scale); });
}

// For spans of at most kPacks packs a thread. They stay in registers, so each key is read once.
// Every load is issued before the first is used, which keeps all of them in flight together.
template <typename T, typename TeamType, int kPacks>
struct ResidentRow {
  using Element = T;
  using Team = TeamType;

  static __device__ __forceinline__ void forward(const T* scores, T* output, Range<T> span,
                                                 float scale) {
    const int rank = Team::rank(), size = Team::size(), packs = span.packs;
    const bool has_loose = rank < span.loose;
    Pack loaded[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (rank + k * size < packs) loaded[k] = __ldg(span.packs_in(scores) + rank + k * size);
    }
    float loose = has_loose ? scaled(float(scores[span.loose_offset(rank)]), scale) : -INFINITY;

    Floats<T> values[kPacks] = {};
    float peak = fmaxf(Max::kIdentity, loose);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (rank + k * size < packs) values[k] = scale_and_track_peak<T>(loaded[k], scale, peak);
    }
    peak = Team::template reduce<Max>(peak);

    float sum = loose = exp_below(loose, peak);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (rank + k * size < packs) sum += exponentiate(values[k], peak);
    }
    const float inverse = 1.0f / Team::template reduce<Sum>(sum);

#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (rank + k * size < packs) {
        span.packs_in(output)[rank + k * size] =
            make_pack<T>([&](int i) { return values[k].at[i] * inverse; });
      }
    }
    if (has_loose) output[span.loose_offset(rank)] = T(loose * inverse);
  }

  static __device__ __forceinline__ void backward(const T* p, const T* g, T* output, Range<T> span,
                                                  float scale) {
    const int rank = Team::rank(), size = Team::size(), packs = span.packs;
    const bool has_loose = rank < span.loose;
    Pack p_packs[kPacks] = {}, g_packs[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (rank + k * size < packs) {
        p_packs[k] = __ldg(span.packs_in(p) + rank + k * size);
        g_packs[k] = __ldg(span.packs_in(g) + rank + k * size);
      }
    }
    const float loose_p = has_loose ? float(p[span.loose_offset(rank)]) : 0.0f;
    const float loose_g = has_loose ? float(g[span.loose_offset(rank)]) : 0.0f;

    float sum = loose_p * loose_g;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) sum += dot<T>(p_packs[k], g_packs[k]);
    const float mean = Team::template reduce<Sum>(sum);

#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (rank + k * size < packs) {
        span.packs_in(output)[rank + k * size] =
            score_gradients<T>(p_packs[k], g_packs[k], mean, scale);
      }
    }
    if (has_loose) {
      output[span.loose_offset(rank)] = T(score_gradient(loose_p, loose_g, mean, scale));
    }
  }
};

// For spans of any length, read twice: once to reduce, and once to write.
template <typename T>
struct LongRow {
  using Element = T;
  using Team = BlockTeam;

  static __device__ __forceinline__ void forward(const T* scores, T* output, Range<T> span,
                                                 float scale) {
    const int rank = Team::rank(), size = Team::size();
    const bool has_loose = rank < span.loose;
    const float loose =
        has_loose ? scaled(float(scores[span.loose_offset(rank)]), scale) : -INFINITY;

    // The sum is kept relative to the largest score that this thread has met so far.
    float own_peak = fmaxf(Max::kIdentity, loose), sum = exp_below(loose, own_peak);
#pragma unroll 4
    for (int64_t k = rank; k < span.packs; k += size) {
      const float earlier_peak = own_peak;
      Floats<T> values = scale_and_track_peak<T>(__ldg(span.packs_in(scores) + k), scale, own_peak);
      sum = sum * exp_below(earlier_peak, own_peak) + exponentiate(values, own_peak);
    }
    const float peak = Team::reduce<Max>(own_peak);
    const float inverse = 1.0f / Team::reduce<Sum>(sum * exp_below(own_peak, peak));

    const auto probability = [&](float score) { return exp_below(score, peak) * inverse; };
#pragma unroll 4
    for (int64_t k = rank; k < span.packs; k += size) {
      const Floats<T> values = unpack<T>(__ldg(span.packs_in(scores) + k));
      span.packs_in(output)[k] =
          make_pack<T>([&](int i) { return probability(scaled(values.at[i], scale)); });
    }
    if (has_loose) output[span.loose_offset(rank)] = T(probability(loose));
  }

  static __device__ __forceinline__ void backward(const T* p, const T* g, T* output, Range<T> span,
                                                  float scale) {
    const int rank = Team::rank(), size = Team::size();
    const bool has_loose = rank < span.loose;
    const float loose_p = has_loose ? float(p[span.loose_offset(rank)]) : 0.0f;
    const float loose_g = has_loose ? float(g[span.loose_offset(rank)]) : 0.0f;

    float sum = loose_p * loose_g;
#pragma unroll 2
    for (int64_t k = rank; k < span.packs; k += size) {
      sum += dot<T>(__ldg(span.packs_in(p) + k), __ldg(span.packs_in(g) + k));
    }
    const float mean = Team::reduce<Sum>(sum);

#pragma unroll 2
    for (int64_t k = rank; k < span.packs; k += size) {
      span.packs_in(output)[k] = score_gradients<T>(__ldg(span.packs_in(p) + k),
                                                    __ldg(span.packs_in(g) + k), mean, scale);
    }
    if (has_loose) {
      output[span.loose_offset(rank)] = T(score_gradient(loose_p, loose_g, mean, scale));
    }
  }
};

}  // namespace megatron_ext::cuda
