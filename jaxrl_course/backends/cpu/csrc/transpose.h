// A transposed copy of a matrix, which the gradient of a layer's input multiplies by.
#pragma once

#include "vectors.h"

// Zipping a square's upper half with its lower half, log2(kLanes) times, transposes it.
INLINE void transpose_square(const float *from, Index from_down, float *to, Index to_down) {
  Vector rows[kLanes], zipped[kLanes];
  for (int i = 0; i < kLanes; i++) rows[i] = load(from + i * from_down);
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    for (int i = 0; i < kLanes / 2; i++) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2]);
    }
    for (int i = 0; i < kLanes; i++) rows[i] = zipped[i];
  }
  for (int i = 0; i < kLanes; i++) store(to + i * to_down, rows[i]);
}

void transpose(const float *from, float *to, Index height, Index width) {
  Index rows = height - height % kLanes, columns = width - width % kLanes;
  for (Index i = 0; i < rows; i += kLanes)
    for (Index j = 0; j < columns; j += kLanes)
      transpose_square(from + i * width + j, width, to + j * height + i, height);
  for (Index i = 0; i < height; i++)
    for (Index j = i < rows ? columns : 0; j < width; j++) to[j * height + i] = from[i * width + j];
}
