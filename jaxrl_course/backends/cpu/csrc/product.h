// The matrix product that every layer uses, cut into pieces that stay in the nearest cache.
#pragma once

#include "tiles.h"

constexpr Index kNarrow = kLanes > 4 ? 4 : 3;  // the most columns of an output layer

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

// Copies a strip of `b`, stored by rows or by columns, to rows that are `down` apart.
void pack(Matrix b, Index depth, Index width, float *to, Index down) {
  if (b.across == 1) {
    for (Index k = 0; k < depth; k++) copy_padded(b.from(k, 0).data, to + k * down, width);
    return;
  }
  Index rows = depth - depth % kLanes, columns = width - width % kLanes;
  for (Index j = 0; j < columns; j += kLanes)
    for (Index k = 0; k < rows; k += kLanes)
      transpose_square(b.from(k, j).data, b.across, to + k * down + j, down);
  for (Index k = 0; k < depth; k++)
    for (Index j = k < rows ? columns : 0; j < width; j++) to[k * down + j] = *b.from(k, j).data;
}

// Tiles read a strip of `b` where it lies, unless it is stored by columns, or its rows are so far
// apart that they would push each other out of the cache. A slice is some terms of every sum.
template <int Vectors = kTileVectors>
void wide(const Product &whole) {
  constexpr Index kStrip = Vectors * kLanes, kSlice = std::min<Index>(128, 4096 / kStrip);
  alignas(64) float near[kSlice * kStrip];
  bool packs = whole.b.across != 1 || (whole.b.down % 128 == 0 && whole.height >= 24);
  packs |= Vectors == kSparseVectors && whole.b.down != kStrip;
  Strips *kept = whole.kept && whole.kept->data ? whole.kept : nullptr;
  float *next = kept ? kept->data : near;
  Product p = whole;
  for (Index k = 0; k < whole.depth; k += kSlice) {
    p.depth = std::min(kSlice, whole.depth - k), p.a = whole.a.from(0, k);
    p.finish = k + kSlice < whole.depth ? Finish{} : whole.finish;
    for (Index column = 0; column < p.width; column += kStrip) {
      Index width = std::min(kStrip, p.width - column);
      p.b = whole.b.from(k, column);
      if (packs) {
        if (!(kept && kept->ready)) pack(p.b, p.depth, width, next, kStrip);
        p.b = {next, kStrip}, next += kept ? p.depth * kStrip : 0;
      }
      Vectors == kSparseVectors ? tiles<1, Vectors, true>(p, 0, column) : strip(p, column, width);
    }
    p.start = p.c, p.bias = nullptr;
  }
  if (kept) kept->ready = true;
}

// Columns of `a` that lie very far apart would miss the cache at every term, so they are copied.
// Only the weights' gradient has such an `a`: it has nothing to finish, and starts from `c` or 0.
void wide_in_panels(const Product &whole) {
  constexpr Index kRows = 192, kApart = kRows + kPadding, kTerms = 128;
  alignas(64) float panel[kTerms * kApart];
  for (Index top = 0; top < whole.height; top += kRows)
    for (Index k = 0; k < whole.depth; k += kTerms) {
      Index rows = std::min(kRows, whole.height - top), depth = std::min(kTerms, whole.depth - k);
      for (Index i = 0; i < depth; i++)
        copy_padded(whole.a.from(top, k + i).data, panel + i * kApart, rows);
      float *c = whole.c + top * whole.width;
      wide({rows, depth, whole.width, {panel, 1, kApart}, whole.b.from(k, 0), c,
            k || whole.start ? c : nullptr});
    }
}

// An output layer has too few columns to fill a vector, so the vectors run along `a` instead.

// For an `a` stored by rows: each number of `c` is a dot product, and a vector holds several rows.
template <int Width = kNarrow>
void narrow_by_rows(const Product p) {
  if constexpr (Width > 1)
    if (p.width < Width) return narrow_by_rows<Width - 1>(p);
  constexpr int kRows = kLanes / Width, kTerms = 256;
  alignas(64) float columns[Width][kTerms];
  Vector bias = {};
  for (int i = 0; i < kLanes && p.bias; i++) bias[i] = p.bias[i % Width];
  const float *start = p.start;
  for (Index k = 0; k < p.depth; k += kTerms, start = p.c, bias = Vector{}) {
    Index depth = std::min<Index>(kTerms, p.depth - k);
    for (Index i = 0; i < depth; i++)
      for (int j = 0; j < Width; j++) columns[j][i] = *p.b.from(k + i, j).data;
    for (Index top = 0; top < p.height; top += kRows) {
      Index rows = std::min<Index>(kRows, p.height - top), at = top * Width;
      Vector sums[kLanes] = {};
      for_vectors(depth, [&](Index i, Index n) ALWAYS {
        const float *a = p.a.from(top, k + i).data;
#pragma GCC unroll 16
        for (int r = 0; r < kRows; a += ++r < rows ? p.a.down : 0)
          for (int j = 0; j < Width; j++)
            sums[r * Width + j] += load(a, n) * load(columns[j] + i, n);
      });
      Vector totals = bias + sum_of_each(sums, std::make_integer_sequence<int, kLanes>());
      store(p.c + at, start ? totals + load(start + at, rows * Width) : totals, rows * Width);
    }
  }
}

// For an `a` stored by columns: the transposed product, which is wide. It has no bias.
void narrow_by_columns(const Product p) {
  constexpr Index kSlice = 128;
  alignas(64) float flipped[kNarrow * kSlice];
  for (Index top = 0; top < p.height; top += kSlice) {
    Index rows = std::min(kSlice, p.height - top);
    wide({p.width, p.depth, rows, p.b.transposed(), p.a.from(top, 0).transposed(), flipped});
    for (Index j = 0; j < p.width; j++)
      for (Index r = 0, at = top * p.width + j; r < rows; r++, at += p.width)
        p.c[at] = (p.start ? p.start[at] : 0) + flipped[j * rows + r];
  }
}

void multiply(const Product &p) {
  if (p.a.across % 512 == 0 && p.width >= 128) return wide_in_panels(p);
  if constexpr (kLanes == 8)
    if (p.sparse && (p.width | p.depth) % 64 == 0 && p.height >= 4) return wide<kSparseVectors>(p);
  if (p.width > kNarrow) return wide(p);
  p.a.across == 1 ? narrow_by_rows(p) : narrow_by_columns(p);
  const Finish &f = p.finish;
  if (f.saved) return chain(f.activation, p.c, f.saved, p.c, f.sums, p.height, p.width);
  activate(f.activation, p.c, f.slopes, p.height * p.width);
}
