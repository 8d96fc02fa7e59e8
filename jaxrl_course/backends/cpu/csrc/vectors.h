// Loops over floats, a vector at a time. The file that includes this has chosen the width.
#pragma once

#define INLINE inline __attribute__((always_inline))

INLINE Vector splat(float x) { return x - Vector{}; }

// The first `count` floats. A load fills the other lanes with zeros.
INLINE Vector load(const float *from, Index count = kLanes) {
  if (count < kLanes) return load_some(from, count);
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store(float *to, Vector v, Index count = kLanes) {
  if (count < kLanes) return store_some(to, v, count);
  std::memcpy(to, &v, sizeof v);
}

// Calls `body(start, count)` for each whole vector of an array, and then for what is left.
template <typename Body>
INLINE void for_vectors(Index size, Body body) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) body(start, kLanes);
  if (start < size) body(start, size - start);
}

// Lanes `First`, `First + 1` and so on of `a` and `b`, taking turns.
template <int First, int... Lane>
INLINE Vector zip(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  return Vector{(Lane % 2 ? b : a)[(First + Lane / 2) % kLanes]...};
}
template <int First>
INLINE Vector zip(Vector a, Vector b) {
  return zip<First>(a, b, std::make_integer_sequence<int, kLanes>());
}

typedef float Four __attribute__((vector_size(16)));

INLINE Four folded(Vector v) {
  Four parts[kLanes / 4];
  std::memcpy(parts, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; i++) parts[0] += parts[i];
  return parts[0];
}

INLINE float sum(Vector v) {
  Four total = folded(v);
  return (total[0] + total[2]) + (total[1] + total[3]);
}

// Its even lanes add up to the sum of `a`, and its odd lanes to that of `b`.
INLINE Vector merged(Vector a, Vector b) { return zip<0>(a, b) + zip<kLanes / 2>(a, b); }

// Four sums for little more than the price of one.
INLINE Four sum_of_each(const Vector (&v)[4]) {
  return folded(merged(merged(v[0], v[2]), merged(v[1], v[3])));
}

// `larger` and `smaller` return their second argument if it is NaN.
INLINE Vector within(Vector x, float limit) {
  return larger(splat(-limit), smaller(splat(limit), x));
}

// A ratio of polynomials, fitted on [0, 9] to a relative error of 3e-8. It then passes 1, so a
// saturated unit gives exactly 1 and has no slope.
INLINE Vector tanh_of(Vector x) {
  x = within(x, 10.0f);
  Vector s = x * x;
  Vector p = (((1.341982438e-8f * s + 2.066126410e-5f) * s + 3.498996159e-3f) * s + 0.1338398034f);
  Vector q = (((7.804730310e-7f * s + 3.291038515e-4f) * s + 2.589020668e-2f) * s + 0.4671730182f);
  return within(x * (p * s + 1.0f) / (q * s + 1.0f), 1.0f);
}
