// The entry points of each instruction set: rows.h, compiled with its flags.
#pragma once

#include "problem.h"

namespace megatron_ext::cpu {

constexpr int64_t kCacheLine = 64;

// A span is widened to whole vectors at both ends, so scratch needs this many floats beyond `keys`.
constexpr int64_t kScratchPadding = 32;

// Computes rows [first, last). `scratch` starts on a cache line and belongs to the calling thread.
using Kernel = void(const Problem& problem, int64_t first, int64_t last, float* scratch);

Kernel softmax_portable;
#ifdef __x86_64__
Kernel softmax_avx2;
Kernel softmax_avx512;
#endif

}  // namespace megatron_ext::cpu
