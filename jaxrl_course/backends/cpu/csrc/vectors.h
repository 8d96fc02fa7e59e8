// Loops over floats, a vector at a time. The file that includes this has chosen the width.
#pragma once

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS

typedef Vector Unaligned __attribute__((aligned(4)));

INLINE Vector splat(float x) { return x - Vector{}; }

// The first `count` floats. A load fills the other lanes with zeros.
INLINE Vector load(const float *from, Index count = kLanes) {
  if (count < kLanes) return load_some(from, count);
  return *reinterpret_cast<const Unaligned *>(from);
}

INLINE void store(float *to, Vector v, Index count = kLanes) {
  if (count < kLanes) return store_some(to, v, count);
  *reinterpret_cast<Unaligned *>(to) = v;
}

// Calls `body(start, count)` for each whole vector of an array, and then for what is left.
template <typename Body>
INLINE void for_vectors(Index size, Body body) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) body(start, kLanes);
  if (start < size) body(start, size - start);
}

// It writes whole vectors, so there must be `kPadding` floats to spare at the end.
INLINE void copy_padded(const float *from, float *to, Index size) {
  for_vectors(size, [=](Index i, Index n) { store(to + i, load(from + i, n)); });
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

INLINE float sum(Vector v) {
  Four parts[kLanes / 4];
  std::memcpy(parts, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; i++) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Lane i is the sum of `v[i]`. Each round merges two vectors into one that holds half sums of both.
template <int Half = kLanes / 2, int... Lane>
INLINE Vector sum_of_each(Vector (&v)[kLanes], std::integer_sequence<int, Lane...> lanes) {
#pragma GCC unroll 8
  for (int i = 0; i < Half; i++) {
    Vector a = v[i], b = v[i + Half];
    v[i] = Vector{(Lane & Half ? b : a)[Lane]...} + Vector{(Lane & Half ? b : a)[Lane ^ Half]...};
  }
  if constexpr (Half > 1) return sum_of_each<Half / 2>(v, lanes);
  return v[0];
}
