// The matrix product that every layer uses, computed in tiles that fit the vector registers.
#pragma once

#include "vectors.h"

// c = start + a b, where `a` is height x depth and `b` is depth x width.
struct Product {
  Index height, depth, width;
  const float *a;
  Index a_down, a_across;  // its strides, so that a transposed `a` needs no copy
  const float *b;
  Index b_down;
  const float *start;  // null for zeros
  Index start_down;    // 0 repeats one row, such as a bias
  float *c;

  float first(Index row, Index column) const {
    return start ? start[row * start_down + column] : 0;
  }
};

// `last` is how many lanes of the tile's last vector are in use.
template <int Rows, int Vectors>
INLINE void tile(const Product &p, Index row, Index column, Index last) {
  Vector sums[Rows][Vectors] = {};
  for (int r = 0; r < Rows && p.start; r++)
    for (int v = 0; v < Vectors; v++) {
      const float *start = p.start + (row + r) * p.start_down + column;
      sums[r][v] = load(start + v * kLanes, v + 1 < Vectors ? kLanes : last);
    }

  const float *a = p.a + row * p.a_down, *b = p.b + column;
  Index left = p.depth;
  do {
    Vector across[Vectors];
    for (int v = 0; v < Vectors; v++)
      across[v] = load(b + v * kLanes, v + 1 < Vectors ? kLanes : last);
    for (int r = 0; r < Rows; r++)
      for (int v = 0; v < Vectors; v++) sums[r][v] += a[r * p.a_down] * across[v];
    a += p.a_across, b += p.b_down;
  } while (--left);

  for (int r = 0; r < Rows; r++)
    for (int v = 0; v < Vectors; v++) {
      float *c = p.c + (row + r) * p.width + column;
      store(c + v * kLanes, sums[r][v], v + 1 < Vectors ? kLanes : last);
    }
}

// One strip of columns from `row` down: tall tiles first, and shorter ones for the rest.
template <int Rows, int Vectors, bool Whole>
void strip(const Product p, Index row, Index column) {
  Index last = Whole ? kLanes : p.width & (kLanes - 1);
  for (; row + Rows <= p.height; row += Rows) tile<Rows, Vectors>(p, row, column, last);
  if constexpr (Rows > 1)
    if (row < p.height) strip<(Rows > 4 ? 4 : Rows / 2), Vectors, Whole>(p, row, column);
}

// Wide strips first. The narrowest has one sum to a row, and takes more rows to stay busy.
template <int Vectors = kTileVectors>
void strips(const Product &p, Index column = 0) {
  constexpr int rows = Vectors > 1 ? kTileRows : 8;
  for (; column + Vectors * kLanes <= p.width; column += Vectors * kLanes)
    strip<rows, Vectors, true>(p, 0, column);
  if (p.width - column > (Vectors - 1) * kLanes) return strip<rows, Vectors, false>(p, 0, column);
  if constexpr (Vectors > 1) strips<Vectors - 1>(p, column);
}

// An output layer has too few columns to fill a vector, so the vectors run along `a` instead.
constexpr Index kSlice = 128, kNarrow = kLanes > 4 ? 4 : 3;

// For an `a` stored by rows: each number of `c` is a dot product.
void narrow_by_rows(const Product p) {
  alignas(64) float column[kSlice];
  for (Index j = 0; j < p.width; j++) {
    for (Index k = 0; k < p.depth; k++) column[k] = p.b[k * p.width + j];
    for (Index row = 0; row < p.height; row += 4) {
      Index rows = p.height - row < 4 ? p.height - row : 4;
      Vector sums[4] = {};
      for_vectors(p.depth, [&](Index k, Index n) {
        for (int r = 0; r < 4; r++)
          sums[r] += load(p.a + (row + (r < rows ? r : 0)) * p.a_down + k, n) * load(column + k, n);
      });
      Four totals = sum_of_each(sums);
      for (int r = 0; r < 4; r++)
        if (r < rows) p.c[(row + r) * p.width + j] = p.first(row + r, j) + totals[r];
    }
  }
}

// For an `a` stored by columns: the transposed product, which is wide.
void narrow_by_columns(const Product p) {
  alignas(64) float flipped[kNarrow * kSlice];
  for (Index top = 0; top < p.height; top += kSlice) {
    Index rows = p.height - top < kSlice ? p.height - top : kSlice;
    strips({p.width, p.depth, rows, p.b, 1, p.width, p.a + top, p.a_across, nullptr, 0, flipped});
    for (Index j = 0; j < p.width; j++)
      for (Index r = 0; r < rows; r++)
        p.c[(top + r) * p.width + j] = p.first(top + r, j) + flipped[j * rows + r];
  }
}

// A long sum goes in slices, so that a strip of `b` stays in the nearest cache.
void multiply(Product p) {
  for (Index left = p.depth;; left -= kSlice) {
    p.depth = left < kSlice ? left : kSlice;
    if (p.width <= kNarrow && p.a_across == 1)
      narrow_by_rows(p);
    else if (p.width <= kNarrow && p.a_down == 1)
      narrow_by_columns(p);
    else
      strips(p);
    if (left <= kSlice) return;
    p.a += kSlice * p.a_across, p.b += kSlice * p.b_down;
    p.start = p.c, p.start_down = p.width;
  }
}
