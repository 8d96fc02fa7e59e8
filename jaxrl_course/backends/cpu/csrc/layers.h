// Each kind of layer, forward and backward, on a block of samples.
#pragma once

#include "product.h"

// Dense: y = x W + b. A convolution is the same, with a row of `x` for each patch.

void dense(const Layer &l, const float *x, float *y, Index rows) {
  multiply({rows, l.height, l.width, x, l.height, 1, l.weights, l.width, l.bias, 0, y});
}

void dense_weights(const Layer &l, const Gradients &d, const float *x, const float *dy,
                   Index rows) {
  static const float one = 1;
  multiply({l.height, rows, l.width, x, 1, l.height, dy, l.width, d.weights, l.width, d.weights});
  multiply({1, rows, l.width, &one, 0, 0, dy, l.width, d.bias, 0, d.bias});
}

void dense_inputs(const Layer &l, const Gradients &d, const float *dy, float *dx, Index rows) {
  multiply({rows, l.width, l.height, dy, l.width, 1, d.transposed, l.height, nullptr, 0, dx});
}

// Calls `body(place in the image, place among the patches, count)` for each piece of each patch.
template <typename Body>
INLINE void for_patches(const Shape l, Body body) {
  Index line = l.side * l.channels, down = l.outputs / l.width / l.across, place = 0;
  for (Index i = 0; i < down; i++)
    for (Index j = 0; j < l.across; j++)
      for (Index k = 0; k < l.side; k++, place += line) {
        Index corner = ((i * l.stride + k) * l.image_width + j * l.stride) * l.channels;
        for_vectors(line, [&](Index at, Index n) { body(corner + at, place + at, n); });
      }
}

void gather_patches(const Layer &l, const float *image) {
  float *patches = l.scratch;
  for_patches(l, [=](Index from, Index to, Index n) {
    store(patches + to, load(image + from, n), n);
  });
}

void convolution_backward(const Layer &l, const Gradients &d, const float *dy, Index sample) {
  Index patches = l.outputs / l.width;
  if (d.weights) {
    gather_patches(l, l.x + sample * l.inputs);
    dense_weights(l, d, l.scratch, dy, patches);
  }
  if (!d.x) return;
  float *image = d.x + sample * l.inputs;
  dense_inputs(l, d, dy, l.scratch, patches);
  std::memset(image, 0, l.inputs * sizeof(float));
  for_patches(l, [&](Index to, Index from, Index n) {
    store(image + to, load(image + to, n) + load(l.scratch + from, n), n);
  });
}

// Layer normalisation: y = (x - mean) * scale * weights + bias, with Flax's variance and epsilon.

struct Spread {
  float mean, scale;
};

INLINE Spread spread_of(const float *x, Index size) {
  Vector total = {}, squares = {};
  for_vectors(size, [&](Index i, Index n) {
    Vector v = load(x + i, n);
    total += v, squares += v * v;
  });
  float mean = sum(total) / size, variance = sum(squares) / size - mean * mean;
  return {mean, 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + 1e-6f)};
}

void norm(const Layer l, const float *x, float *y) {
  Spread s = spread_of(x, l.inputs);
  for_vectors(l.inputs, [&](Index i, Index n) {
    Vector gain = s.scale * load(l.weights + i, n);
    store(y + i, (load(x + i, n) - s.mean) * gain + load(l.bias + i, n), n);
  });
}

void norm_backward(const Layer l, const Gradients d, const float *dy, Index sample) {
  const float *x = l.x + sample * l.inputs;
  Spread s = spread_of(x, l.inputs);
  Vector total = {}, along = {};
  for_vectors(l.inputs, [&](Index i, Index n) {
    Vector unit = (load(x + i, n) - s.mean) * s.scale, g = load(dy + i, n);
    if (d.weights) {
      store(d.weights + i, load(d.weights + i, n) + g * unit, n);
      store(d.bias + i, load(d.bias + i, n) + g, n);
    }
    g *= load(l.weights + i, n);
    total += g, along += g * unit;
  });
  if (!d.x) return;
  // What would only shift the sample, or only stretch it, is undone by the normalisation.
  float shift = sum(total) / l.inputs, stretch = sum(along) / l.inputs;
  for_vectors(l.inputs, [&](Index i, Index n) {
    Vector unit = (load(x + i, n) - s.mean) * s.scale, g = load(dy + i, n) * load(l.weights + i, n);
    store(d.x + sample * l.inputs + i, (g - shift - unit * stretch) * s.scale, n);
  });
}

// A whole layer. Both activations have a slope that their output gives.

void forward(const Layer &l, Index samples) {
  if (l.kind == kDense) dense(l, l.x, l.y, samples);
  for (Index s = 0; l.kind == kNorm && s < samples; s++)
    norm(l, l.x + s * l.inputs, l.y + s * l.outputs);
  for (Index s = 0; l.kind == kConvolution && s < samples; s++) {
    gather_patches(l, l.x + s * l.inputs);
    dense(l, l.scratch, l.y + s * l.outputs, l.outputs / l.width);
  }

  float *y = l.y;
  Index size = samples * l.outputs;
  if (l.activation == kTanh)
    for_vectors(size, [=](Index i, Index n) { store(y + i, tanh_of(load(y + i, n)), n); });
  if (l.activation == kRelu)
    for_vectors(size, [=](Index i, Index n) { store(y + i, larger(Vector{}, load(y + i, n)), n); });
}

void backward(const Layer &l, const Gradients &d, Index samples) {
  const float *y = l.y, *outer = d.y;
  float *inner = d.inner;
  Index size = samples * l.outputs;
  if (l.activation == kTanh)
    for_vectors(size, [=](Index i, Index n) {
      Vector out = load(y + i, n);
      store(inner + i, load(outer + i, n) * (1.0f - out * out), n);
    });
  if (l.activation == kRelu)
    for_vectors(size, [=](Index i, Index n) {
      store(inner + i, load(y + i, n) > 0.0f ? load(outer + i, n) : Vector{}, n);
    });
  const float *dy = l.activation == kNone ? outer : inner;

  if (l.kind == kDense && d.weights) dense_weights(l, d, l.x, dy, samples);
  if (l.kind == kDense && d.x) dense_inputs(l, d, dy, d.x, samples);
  for (Index s = 0; l.kind == kNorm && s < samples; s++) norm_backward(l, d, dy + s * l.outputs, s);
  for (Index s = 0; l.kind == kConvolution && s < samples; s++)
    convolution_backward(l, d, dy + s * l.outputs, s);
}
