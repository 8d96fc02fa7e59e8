// The activations, and their slopes.
#pragma once

#include "vectors.h"

// `larger` and `smaller` return their second argument if it is NaN.
INLINE Vector within(Vector x, float limit) {
  return larger(splat(-limit), smaller(splat(limit), x));
}

// A ratio of polynomials, fitted on [0, 9] to a relative error of 3e-8. It then passes 1, so a
// saturated unit gives exactly 1 and has no slope.
INLINE Vector tanh_of(Vector x) {
  Vector s = smaller(splat(100.0f), x * x);
  Vector p = ((19.2223119f * s + 3912.79072f) * s + 161193.281f) * s + 1259243.41f;
  Vector q = (((s + 421.672292f) * s + 33172.4552f) * s + 598576.76f) * s + 1281274.25f;
  return within(x * (p / q + 0.0171944755f), 1.0f);
}

INLINE Vector sigmoid_of(Vector x) { return 0.5f * tanh_of(0.5f * x) + 0.5f; }

// exp(x) - 1 = 2 t / (1 - t), where t = tanh(x / 2).
INLINE Vector elu_of(Vector x) {
  Vector t = tanh_of(0.5f * x);
  return x > 0.0f ? x : (t + t) / (1.0f - t);
}

// Calls `body(function)`. `function(x, at, count)` is the activation of the vector at `at`. Swish
// and GELU also write their slopes there, unless `slopes` is null.
template <typename Body>
INLINE void with_activation(Activation activation, float *slopes, Body body) {
  switch (activation) {
    case kNone: return body([](Vector x, Index, Index) { return x; });
    case kRelu: return body([](Vector x, Index, Index) { return larger(Vector{}, x); });
    case kTanh: return body([](Vector x, Index, Index) ALWAYS { return tanh_of(x); });
    case kElu: return body([](Vector x, Index, Index) ALWAYS { return elu_of(x); });
  }
  // Both are x (1 + tanh u) / 2, where u = a x + b x^3.
  const float a = activation == kSwish ? 0.5f : 0.7978845608f;
  const float b = activation == kSwish ? 0.0f : 0.044715f * a;
  body([=](Vector x, Index at, Index count) ALWAYS {
    Vector s = b * x * x, gate = 0.5f * tanh_of(x * (s + a)) + 0.5f, y = x * gate;
    if (slopes) store(slopes + at, (6 * s + 2 * a) * (y - y * gate) + gate, count);
    return y;
  });
}

void activate(Activation activation, float *y, float *slopes, Index size) {
  if (activation == kNone) return;
  with_activation(activation, slopes, [=](auto function) {
    for_vectors(size, [=](Index i, Index n) ALWAYS {
      store(y + i, function(load(y + i, n), i, n), n);
    });
  });
}

// Calls `body(chain)`. `chain(g, saved)` takes a gradient back through the activation, given its
// output or, if it saves slopes, its slope.
template <typename Body>
INLINE void with_chain_rule(Activation activation, Body body) {
  switch (activation) {
    case kNone: return body([](Vector g, Vector) { return g; });
    case kRelu: return body([](Vector g, Vector y) { return y > 0.0f ? g : Vector{}; });
    case kTanh: return body([](Vector g, Vector y) { return g * (1.0f - y * y); });
    case kElu: return body([](Vector g, Vector y) { return g * smaller(Vector{}, y) + g; });
    default: return body([](Vector g, Vector slope) { return g * slope; });
  }
}

// dz = the chain rule on dy. Its columns are added to `sums`, unless that is null.
void chain(Activation activation, const float *dy, const float *saved, float *dz, float *sums,
           Index rows, Index width) {
  constexpr Index kAtOnce = 32;
  with_chain_rule(activation, [=](auto rule) {
    for (Index top = 0; top < rows; top += kAtOnce)
      for_vectors(width, [&](Index i, Index n) {
        Vector total = {};
        for (Index row = top; row < std::min(top + kAtOnce, rows); row++) {
          Index at = row * width + i;
          Vector g = rule(load(dy + at, n), load(saved + at, n));
          if (activation != kNone) store(dz + at, g, n);
          total += g;
        }
        if (sums) store(sums + i, load(sums + i, n) + total, n);
      });
  });
}
