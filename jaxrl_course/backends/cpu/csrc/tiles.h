// A strip of a matrix product, computed in tiles that fit the vector registers.
#pragma once

#include "activations.h"

// The strides let a transposed matrix stay as it lies.
struct Matrix {
  const float *data;
  Index down, across = 1;

  Matrix from(Index row, Index column) const {
    return {data + row * down + column * across, down, across};
  }
  Matrix transposed() const { return {data, across, down}; }
};

// What is done to a product as it is stored. Forward, that is the activation. Backward, it is the
// chain rule of the layer below, and the sum that is the gradient of that layer's bias.
struct Finish {
  Activation activation = kNone;
  float *slopes = nullptr;
  const float *saved = nullptr;  // not null means backward
  float *sums = nullptr;
};

// c = finish(bias + start + a b), where `a` is height x depth and `b` is depth x width.
// `start`, `slopes` and `saved` lie as `c` does.
struct Product {
  Index height, depth, width;
  Matrix a, b;
  float *c;
  const float *start = nullptr, *bias = nullptr;
  Finish finish = {};
  Strips *kept = nullptr;
  bool sparse = false;  // `a` has been through a ReLU, so about half of it is zeros
};

// A tile of this many vectors has one row, and skips the zeros among its 64 terms. Only AVX2 uses
// it: with AVX-512, 64 columns are too few sums to keep the processor busy.
constexpr int kSparseVectors = 8;
std::uint64_t nonzero(const float *x);  // a bit for each of 64 floats

// Rows from `row` on, of the columns from `column` on. `b` is those columns' own strip, and `last`
// is how many lanes of the last vector are in use.
template <int Rows, int Vectors>
INLINE void tile(const Product &p, Index row, Index column, Index last) {
  const Index down = p.width, corner = row * down + column;
  Vector sums[Rows][Vectors];
  auto each = [&](auto body) ALWAYS {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; r++)
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; v++)
        body(sums[r][v], corner + r * down + v * kLanes, v, v + 1 < Vectors ? kLanes : last);
  };
  Vector across[Vectors] = {};
  for (int v = 0; v < Vectors && p.bias; v++)
    across[v] = load(p.bias + column + v * kLanes, v + 1 < Vectors ? kLanes : last);
  each([&](Vector &sum, Index, int v, Index) { sum = across[v]; });
  if (p.start) each([&](Vector &sum, Index at, int, Index n) { sum += load(p.start + at, n); });

  const Index a_down = p.a.down, a_across = p.a.across, b_down = p.b.down, depth = p.depth;
  auto add_term = [&](const float *a, const float *b) ALWAYS {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; v++)
      across[v] = load(b + v * kLanes, v + 1 < Vectors ? kLanes : last);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; r++)
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; v++) sums[r][v] += a[r * a_down] * across[v];
  };
  const float *a = p.a.data + row * a_down, *b = p.b.data;
  if constexpr (Vectors == kSparseVectors) {
    for (std::uint64_t left = nonzero(a); left; left &= left - 1) {
      const float *terms = b + std::uint64_t(__builtin_ctzll(left)) * Vectors * kLanes;
      asm("" : "+r"(terms));  // Intel splits an instruction whose address has two registers.
      add_term(a + __builtin_ctzll(left), terms);
    }
  } else {
    if (depth < 1) __builtin_unreachable();  // Or the sums would be kept in memory.
#pragma GCC unroll 4
    for (Index k = 0; k < depth; k++, a += a_across, b += b_down) add_term(a, b);
  }

  const Finish &f = p.finish;
  if (f.saved) {
    with_chain_rule(f.activation, [&](auto rule) ALWAYS {
      Vector totals[Vectors] = {};
      each([&](Vector sum, Index at, int v, Index n) {
        sum = rule(sum, load(f.saved + at, n));
        store(p.c + at, sum, n), totals[v] += sum;
      });
      for (int v = 0; v < Vectors && f.sums; v++) {
        Index at = column + v * kLanes, n = v + 1 < Vectors ? kLanes : last;
        store(f.sums + at, load(f.sums + at, n) + totals[v], n);
      }
    });
  } else {
    with_activation(f.activation, f.slopes, [&](auto function) ALWAYS {
      each([&](Vector sum, Index at, int, Index n) ALWAYS {
        store(p.c + at, function(sum, at, n), n);
      });
    });
  }
}

// Tall tiles first, and shorter ones for the rest. Two of four rows beat one of six and one of two.
template <int Rows, int Vectors, bool Whole>
void tiles(const Product &p, Index row, Index column) {
  Index last = Whole ? kLanes : p.width % kLanes;
  for (; row + Rows <= p.height && !(Rows == 6 && row + 8 == p.height); row += Rows)
    tile<Rows, Vectors>(p, row, column, last);
  if constexpr (Rows > 1)
    if (row < p.height) tiles<(Rows > 4 ? 4 : Rows / 2), Vectors, Whole>(p, row, column);
}

// The narrowest strip has one sum to a row, and takes more rows to stay busy.
template <int Vectors = kTileVectors>
void strip(const Product &p, Index column, Index width) {
  constexpr int rows = Vectors > 1 ? kTileRows : 8;
  if (width == Vectors * kLanes) return tiles<rows, Vectors, true>(p, 0, column);
  if (width > (Vectors - 1) * kLanes) return tiles<rows, Vectors, false>(p, 0, column);
  if constexpr (Vectors > 1) strip<Vectors - 1>(p, column, width);
}
