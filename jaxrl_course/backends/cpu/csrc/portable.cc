// The kernels for any processor: four floats at a time, which is NEON on Arm and SSE2 on x86.
#include "kernels.h"

namespace {
constexpr int kLanes = 4;
#if defined(__aarch64__)
constexpr int kTileRows = 4, kTileVectors = 4;
#else
constexpr int kTileRows = 4, kTileVectors = 2;
#endif
typedef float Vector __attribute__((vector_size(4 * kLanes)));

Vector load_some(const float *from, Index count) {
  return Vector{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
}
void store_some(float *to, Vector v, Index count) {
  for (int i = 0; i < kLanes; i++)
    if (i < count) to[i] = v[i];
}
Vector larger(Vector a, Vector b) { return a > b ? a : b; }
Vector smaller(Vector a, Vector b) { return a < b ? a : b; }
Vector root(Vector v) {
  for (int i = 0; i < kLanes; i++) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

#include "adam.h"
#include "gru.h"
#include "layers.h"
}  // namespace

const Kernels kPortable = {join, gather, forward, backward, gru_forward, gru_backward,
                       sum_of_squares, adam};
