// The kernels for AVX2. No other file is compiled with its instructions.
#include "kernels.h"

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,bmi"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,bmi")
#endif

namespace {
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;  // 12 of the 16 registers
typedef float Vector __attribute__((vector_size(4 * kLanes)));

__m256i mask(Index count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
Vector load_some(const float *from, Index count) { return _mm256_maskload_ps(from, mask(count)); }
// A masked store is many times slower than this on AMD's processors.
void store_some(float *to, Vector v, Index count) {
  for (int i = 0; i < kLanes; i++)
    if (i < count) to[i] = v[i];
}
Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
Vector smaller(Vector a, Vector b) { return _mm256_min_ps(a, b); }
Vector root(Vector v) { return _mm256_sqrt_ps(v); }
std::uint64_t nonzero(const float *x) {
  std::uint64_t bits = 0;
  for (int i = 0; i < 64; i += kLanes)
    bits |= std::uint64_t(_mm256_movemask_ps(Vector(_mm256_loadu_ps(x + i) != 0.0f))) << i;
  return bits;
}

#include "adam.h"
#include "gru.h"
#include "layers.h"
}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvx2 = {join, gather, forward, backward, gru_forward, gru_backward,
                       sum_of_squares, adam};
#endif
