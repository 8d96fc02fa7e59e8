// The kernels for AVX-512. No other file is compiled with its instructions.
#include "kernels.h"

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma")
#endif

namespace {
constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;  // 24 of the 32 registers
typedef float Vector __attribute__((vector_size(4 * kLanes)));

__mmask16 mask(Index count) { return (1u << count) - 1; }
Vector load_some(const float *from, Index count) {
  return _mm512_maskz_loadu_ps(mask(count), from);
}
void store_some(float *to, Vector v, Index count) { _mm512_mask_storeu_ps(to, mask(count), v); }
Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
Vector smaller(Vector a, Vector b) { return _mm512_min_ps(a, b); }
Vector root(Vector v) { return _mm512_sqrt_ps(v); }

#include "adam.h"
#include "gru.h"
#include "layers.h"
}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvx512 = {join, gather, forward, backward, gru_forward, gru_backward,
                       sum_of_squares, adam};
#endif
