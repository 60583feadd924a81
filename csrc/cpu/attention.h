// Fused fp32 attention under spans, compiled once for each instruction set like rows.h.
//
// Scores are held transposed, [keys][queries], a chunk of keys at a time. A lane is then one query,
// so its maximum, its sum and its mask need no work across lanes.
#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"

namespace megatron_ext::cpu {
namespace {

constexpr int kVectors = kQueryBlock / kLanes;
constexpr float kLog2OfE = 1.4426950408889634f;

// Element (i, k) of a matmul's left operand lies at data[i * row + k * step].
struct Left {
  const float* data;
  int64_t row, step;
};

// `Rows` x 2 vectors of the result stay in registers: 12 of AVX2's 16.
template <int Rows, bool Add>
inline void patch(Left left, const float* right, float* result, int64_t depth, int64_t width) {
  Floats sums[Rows][2] = {};
  for (int64_t k = 0; k < depth; ++k, left.data += left.step, right += width) {
    const Floats first = read<Floats>(right), second = read<Floats>(right + kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const Floats factor = broadcast(left.data[i * left.row]);
      sums[i][0] += factor * first;
      sums[i][1] += factor * second;
    }
  }
#pragma GCC unroll 12
  for (int n = 0; n < 2 * Rows; ++n) {
    float* const to = result + n / 2 * width + n % 2 * kLanes;
    const Floats value = Add ? sums[n / 2][n % 2] + read<Floats>(to) : sums[n / 2][n % 2];
    std::memcpy(to, &value, sizeof value);
  }
}

// result[rows][width] = (or +=) left[rows][depth] * right[depth][width]
template <bool Add, int Rows = 6>
void product(Left left, const float* right, float* result, int64_t rows, int64_t depth,
             int64_t width) {
  for (; rows >= Rows; rows -= Rows, left.data += Rows * left.row, result += Rows * width) {
    for (int64_t column = 0; column < width; column += 2 * kLanes) {
      patch<Rows, Add>(left, right + column, result + column, depth, width);
    }
  }
  if constexpr (Rows > 1) {
    product<Add, Rows == 6 ? 4 : 1>(left, right, result, rows, depth, width);
  }
}

// Up to kQueryBlock queries of one head. Lanes beyond them see no key.
struct Block {
  const Attention& problem;
  int64_t count, first_query, first_key;  // the last two count through all heads
  int32_t lowest, highest = 0;
  int32_t start[kQueryBlock] = {}, end[kQueryBlock] = {};

  Block(const Attention& problem, int64_t head, int64_t first)
      : problem(problem),
        count(std::min(kQueryBlock, problem.queries - first)),
        first_query(head * problem.queries + first),
        first_key(head * problem.keys),
        lowest(problem.keys) {
    for (int64_t i = 0; i < count; ++i) {
      start[i] = std::clamp<int64_t>(problem.spans[2 * (first + i)], 0, problem.keys);
      end[i] = std::clamp<int64_t>(problem.spans[2 * (first + i) + 1], 0, problem.keys);
      lowest = std::min(lowest, start[i]);
      highest = std::max(highest, end[i]);
    }
  }

  template <typename T>
  T* query_rows(T* tensor) const { return tensor + first_query * problem.width; }
  template <typename T>
  T* key_rows(T* tensor, int64_t key) const { return tensor + (first_key + key) * problem.width; }

  void gather(const float* tensor, float factor, float* columns) const {
    std::fill_n(columns, problem.width * kQueryBlock, 0.0f);
    for (int64_t i = 0; i < count; ++i) {
      const float* row = query_rows(tensor) + i * problem.width;
      for (int64_t d = 0; d < problem.width; ++d) columns[d * kQueryBlock + i] = row[d] * factor;
    }
  }

  void scatter(const float* columns, const float* factors, float* tensor) const {
    for (int64_t i = 0; i < count; ++i) {
      float* row = query_rows(tensor) + i * problem.width;
      for (int64_t d = 0; d < problem.width; ++d) row[d] = columns[d * kQueryBlock + i] * factors[i];
    }
  }

  // For the queries of one vector: `value` where they see the key, and otherwise `hidden`.
  Floats select(int vector, int32_t key, Floats value, float hidden) const {
    const Ints from = read<Ints>(start + vector * kLanes), to = read<Ints>(end + vector * kLanes);
    return ((key >= from) & (key < to)) ? value : broadcast(hidden);
  }
};

inline Floats* vectors(float* floats) { return reinterpret_cast<Floats*>(floats); }

void forward_block(const Attention& problem, const Block& block, float* scratch) {
  const int64_t width = problem.width;
  float *q = scratch, *out = q + width * kQueryBlock, *scores = out + width * kQueryBlock;
  alignas(kCacheLine) float peaks[kQueryBlock], totals[kQueryBlock] = {};
  std::fill_n(peaks, kQueryBlock, -3e38f);  // finite, since a chunk may be all hidden
  std::fill_n(out, width * kQueryBlock, 0.0f);
  block.gather(problem.q, problem.scale, q);

  for (int32_t first = block.lowest; first < block.highest; first += kKeyChunk) {
    const int64_t keys = std::min<int64_t>(kKeyChunk, block.highest - first);
    product<false>({block.key_rows(problem.k, first), width, 1}, q, scores, keys, width, kQueryBlock);
    for (int v = 0; v < kVectors; ++v) {
      Floats peak = vectors(peaks)[v], total = {};
      for (int key = 0; key < keys; ++key) {
        Floats& score = vectors(scores)[key * kVectors + v];
        score = block.select(v, first + key, score, -INFINITY);
        peak = maximum(peak, score);
      }
      for (int key = 0; key < keys; ++key) {
        Floats& score = vectors(scores)[key * kVectors + v];
        total += score = exp2((score - peak) * kLog2OfE);
      }
      const Floats decay = exp2((vectors(peaks)[v] - peak) * kLog2OfE);
      for (int64_t d = 0; d < width; ++d) vectors(out)[d * kVectors + v] *= decay;
      vectors(totals)[v] = vectors(totals)[v] * decay + total;
      vectors(peaks)[v] = peak;
    }
    product<true>({block.key_rows(problem.v, first), 1, width}, scores, out, width, keys, kQueryBlock);
  }
  for (int64_t i = 0; i < block.count; ++i) {
    totals[i] = totals[i] == 0 ? 0 : 1 / totals[i];
    problem.statistics[2 * (block.first_query + i)] = peaks[i];
    problem.statistics[2 * (block.first_query + i) + 1] = totals[i];
  }
  block.scatter(out, totals, problem.out);
}

void backward_block(const Attention& problem, const Block& block, float* scratch) {
  const int64_t width = problem.width, size = width * kQueryBlock;
  float *q = scratch, *grad = q + size, *q_grad = grad + size;
  float *weights = q_grad + size, *changes = weights + kKeyChunk * kQueryBlock;
  alignas(kCacheLine) float peaks[kQueryBlock] = {}, inverses[kQueryBlock] = {};
  alignas(kCacheLine) float means[kQueryBlock] = {}, ones[kQueryBlock];
  block.gather(problem.out, 1.0f, q_grad);
  block.gather(problem.out_grad, 1.0f, grad);
  for (int64_t n = 0; n < width * kVectors; ++n) {
    vectors(means)[n % kVectors] += vectors(grad)[n] * vectors(q_grad)[n];
  }
  for (int64_t i = 0; i < block.count; ++i) {
    peaks[i] = problem.statistics[2 * (block.first_query + i)];
    inverses[i] = problem.statistics[2 * (block.first_query + i) + 1];
  }
  std::fill_n(q_grad, size, 0.0f);
  block.gather(problem.q, problem.scale, q);

  for (int32_t first = block.lowest; first < block.highest; first += kKeyChunk) {
    const int64_t keys = std::min<int64_t>(kKeyChunk, block.highest - first);
    const float* k = block.key_rows(problem.k, first);
    product<false>({k, width, 1}, q, weights, keys, width, kQueryBlock);
    product<false>({block.key_rows(problem.v, first), width, 1}, grad, changes, keys, width, kQueryBlock);
    for (int v = 0; v < kVectors; ++v) {
      const Floats peak = vectors(peaks)[v], inverse = vectors(inverses)[v], mean = vectors(means)[v];
      for (int key = 0; key < keys; ++key) {
        Floats& weight = vectors(weights)[key * kVectors + v];
        Floats& change = vectors(changes)[key * kVectors + v];
        weight = block.select(v, first + key, exp2((weight - peak) * kLog2OfE) * inverse, 0);
        change = weight * (change - mean) * problem.scale;
      }
    }
    product<true>({k, 1, width}, changes, q_grad, width, keys, kQueryBlock);
    product<true>({weights, kQueryBlock, 1}, block.query_rows(problem.out_grad),
                  block.key_rows(problem.v_grad, first), keys, block.count, width);
    product<true>({changes, kQueryBlock, 1}, block.query_rows(problem.q),
                  block.key_rows(problem.k_grad, first), keys, block.count, width);
  }
  std::fill_n(ones, kQueryBlock, 1.0f);
  block.scatter(q_grad, ones, problem.q_grad);
}

}  // namespace

void MEGATRON_EXT_ATTENTION(const Attention& problem, int64_t head, int64_t first, float* scratch) {
  (problem.out_grad ? backward_block : forward_block)(problem, Block(problem, head, first), scratch);
}

}  // namespace megatron_ext::cpu
