// megatron_ext.ops._cpu: chooses an instruction set and shares the rows out among threads.
#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "binding.h"
#include "cpu/kernels.h"

namespace megatron_ext::cpu {
namespace {

// Spans differ in length, so threads take small tasks as they become free.
constexpr int64_t kElementsPerTask = 1 << 16;

struct InstructionSet {
  std::string name;
  Kernel* softmax;
};

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;  // fastest first
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) {
    sets.push_back({"avx512", softmax_avx512});
  }
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", softmax_avx2});
  }
#endif
  sets.push_back({"portable", softmax_portable});
  return sets;
}

const std::vector<InstructionSet> kInstructionSets = detect_instruction_sets();

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kInstructionSets) names.push_back(set.name);
  return names;
}

const InstructionSet& set_named(const std::string& name) {
  for (const InstructionSet& set : kInstructionSets) {
    if (set.name == name) return set;
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

// Sharp attention yields results below 1e-38, and each costs an x86 core over 100 cycles.
struct FlushSubnormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

// Calls `work(task, scratch)` for each task, with scratch space that is the thread's own.
template <typename Work>
void share_out(int64_t tasks, int threads, int64_t scratch_floats, Work work) {
  // All of the threads or one: libgomp ends and restarts threads whenever a team changes size.
  const int team = tasks > 1 ? std::max(threads, 1) : 1;
  const int64_t scratch_bytes = divide_up(scratch_floats * sizeof(float), kCacheLine) * kCacheLine;
  const std::unique_ptr<char, void (*)(void*)> scratch(
      static_cast<char*>(std::aligned_alloc(kCacheLine, team * scratch_bytes)), std::free);
  if (!scratch) throw std::bad_alloc();

#pragma omp parallel num_threads(team)
  {
    [[maybe_unused]] const FlushSubnormals flush;
    auto* own = reinterpret_cast<float*>(scratch.get() + omp_get_thread_num() * scratch_bytes);
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < tasks; ++task) work(task, own);
  }
}

void softmax(const ProblemFields& fields, const std::string& instruction_set, int threads) {
  const Problem problem = to_problem(fields);
  Kernel* const kernel = set_named(instruction_set).softmax;
  const int64_t rows = row_count(problem);
  if (rows == 0 || problem.keys == 0) return;

  const int64_t size = divide_up(kElementsPerTask, problem.keys);
  share_out(divide_up(rows, size), threads, problem.keys + kScratchPadding,
            [&](int64_t task, float* scratch) {
              kernel(problem, task * size, std::min(rows, (task + 1) * size), scratch);
            });
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("instruction_sets", instruction_set_names);
  module.def("softmax", softmax, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace megatron_ext::cpu
