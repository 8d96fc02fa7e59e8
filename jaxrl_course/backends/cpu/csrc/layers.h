// A stack of layers, forward and backward, on a block of samples.
#pragma once

#include "product.h"

// Dense: y = x W + b. A convolution is the same, with a row of `x` for each patch.

Matrix weights_of(const Layer &l) { return {l.weights, l.width}; }

void add_weights_gradient(Layer &l, Matrix x, const float *dz, Index rows) {
  const float *start = std::exchange(l.adds, true) ? l.dweights : nullptr;
  multiply({l.height, rows, l.width, x.transposed(), {dz, l.width}, l.dweights, start});
}

// The padding keeps rows of a length such as 256 from pushing each other out of the cache.
Matrix patches_of(const Layer &l) { return {l.patches, l.height + kPadding}; }

// Calls `body(place in the images, patch, place in it)` for each line of some patches.
template <typename Body>
INLINE void for_lines(const Shape l, Index first, Index count, Body body) {
  Index j = first % l.across, i = first / l.across % l.down, sample = first / l.across / l.down;
  for (Index patch = 0; patch < count; patch++) {
    Index corner = sample * l.inputs + i * l.step_down + j * l.step_across;
    for (Index k = 0; k < l.lines; k++) body(corner + k * l.image_line, patch, k * l.line);
    if (++j == l.across) j = 0, i++;
    if (i == l.down) i = 0, sample++;
  }
}

void gather_patches(const Layer l, Index first, Index count) {
  for_lines(l, first, count, [&](Index from, Index patch, Index to) {
    copy_padded(l.x + from, l.patches + patch * patches_of(l).down + to, l.line);
  });
}

void convolve(const Layer &l, Index samples) {
  for (Index first = 0, all = samples * l.down * l.across; first < all; first += kPatches) {
    Index rows = std::min(kPatches, all - first), at = first * l.width;
    gather_patches(l, first, rows);
    multiply({rows, l.height, l.width, patches_of(l), weights_of(l), l.y + at, nullptr, l.bias,
              {l.activation, l.slopes ? l.slopes + at : nullptr}});
  }
}

void convolve_backward(Layer &l, const float *dz, float *dx, Index samples) {
  if (dx) std::fill_n(dx, samples * l.inputs, 0.0f);
  for (Index first = 0, all = samples * l.down * l.across; first < all; first += kPatches) {
    Index rows = std::min(kPatches, all - first);
    if (l.dweights) {
      gather_patches(l, first, rows);
      add_weights_gradient(l, patches_of(l), dz + first * l.width, rows);
    }
    if (!dx) continue;
    multiply({rows, l.width, l.height, {dz + first * l.width, l.width}, weights_of(l).transposed(),
              l.patches, nullptr, nullptr, {}, &l.transposed});
    for_lines(l, first, rows, [&](Index to, Index patch, Index from) {
      const float *line = l.patches + patch * l.height + from;
      for_vectors(l.line, [&](Index i, Index n) {
        store(dx + to + i, load(dx + to + i, n) + load(line + i, n), n);
      });
    });
  }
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

void normalize(const Layer &l, Index samples) {
  for (Index at = 0; at < samples * l.inputs; at += l.inputs) {
    Spread s = spread_of(l.x + at, l.inputs);
    for_vectors(l.inputs, [&](Index i, Index n) {
      Vector gain = s.scale * load(l.weights + i, n);
      store(l.y + at + i, (load(l.x + at + i, n) - s.mean) * gain + load(l.bias + i, n), n);
    });
  }
  activate(l.activation, l.y, l.slopes, samples * l.outputs);
}

void normalize_backward(Layer &l, const float *dz, float *dx, Index samples) {
  if (l.dweights && !std::exchange(l.adds, true)) std::fill_n(l.dweights, l.inputs, 0.0f);
  for (Index at = 0; at < samples * l.inputs; at += l.inputs) {
    Spread s = spread_of(l.x + at, l.inputs);
    auto unit = [&](Index i, Index n) { return (load(l.x + at + i, n) - s.mean) * s.scale; };
    Vector total = {}, along = {};
    for_vectors(l.inputs, [&](Index i, Index n) {
      Vector u = unit(i, n), g = load(dz + at + i, n);
      if (l.dweights) store(l.dweights + i, load(l.dweights + i, n) + g * u, n);
      g *= load(l.weights + i, n);
      total += g, along += g * u;
    });
    if (!dx) continue;
    // What would only shift the sample, or only stretch it, is undone by the normalisation.
    float shift = sum(total) / l.inputs, stretch = sum(along) / l.inputs;
    for_vectors(l.inputs, [&](Index i, Index n) {
      Vector g = load(dz + at + i, n) * load(l.weights + i, n);
      store(dx + at + i, (g - shift - unit(i, n) * stretch) * s.scale, n);
    });
  }
}

// The whole stack.

void join(const Part *parts, Index count, Index samples, float *x) {
  for (Index row = 0; row < samples; row++)
    for (const Part *part = parts; part < parts + count; x += part++->width)
      copy_padded(part->data + row * part->width, x, part->width);
}

void gather(const float *from, const Index *rows, Index count, Index width, float *to) {
  for (Index i = 0; i < count; i++) copy_padded(from + rows[i] * width, to + i * width, width);
}

void forward(const Layer *layers, Index depth, Index samples) {
  for (Index i = 0; i < depth; i++) {
    const Layer &l = layers[i];
    if (l.kind == kNorm) normalize(l, samples);
    if (l.kind == kConvolution) convolve(l, samples);
    if (l.kind == kDense)
      multiply({samples, l.height, l.width, {l.x, l.height}, weights_of(l), l.y,
                l.skip ? layers[i + 1 - l.skip].x : nullptr, l.bias, {l.activation, l.slopes},
                nullptr, i && layers[i - 1].activation == kRelu});
  }
}

const float *saved_by(const Layer &l) { return saves_slopes(l.activation) ? l.slopes : l.y; }

// Takes `dy` back through a layer's activation, and adds it to the gradient of the bias.
const float *unactivated(const Layer &l, const float *dy, Index samples) {
  chain(l.activation, dy, saved_by(l), l.dz, l.dbias, samples * (l.outputs / l.width), l.width);
  return l.activation == kNone ? dy : l.dz;
}

// `dx` has the gradients of the input's parts, and a null for each that nobody wants. There are
// several only before a dense layer that begins no residual block.
void backward(Layer *layers, Index depth, Index samples, const float *dy, const Part *dx,
              Index parts) {
  const float *dz = unactivated(layers[depth - 1], dy, samples), *skipped = nullptr;
  for (Index i = depth - 1, block_begins = -1; i >= 0; i--) {
    Layer &l = layers[i];
    if (l.skip) skipped = dz, block_begins = i + 1 - l.skip;
    const float *also = i == block_begins ? skipped : nullptr;
    float *below = i ? layers[i - 1].dz : dx->data;
    bool finished = i == 0;
    if (l.kind == kDense) {
      if (l.dweights) add_weights_gradient(l, {l.x, l.height}, dz, samples);
      Matrix back = weights_of(l).transposed();
      Product p = {samples, l.width, l.height, {dz, l.width}, back, below, also};
      if (i && (finished = layers[i - 1].kind != kConvolution))
        p.finish = {layers[i - 1].activation, nullptr, saved_by(layers[i - 1]),
                    layers[i - 1].dbias};
      p.sparse = l.activation == kRelu;
      if (i || parts == 1) p.kept = &l.transposed;
      if (i) multiply(p);
      for (Index j = 0; i == 0 && j < parts; p.b = p.b.from(0, dx[j++].width))
        if (p.width = dx[j].width, p.c = dx[j].data; p.c) multiply(p);
    } else {
      (l.kind == kNorm ? normalize_backward : convolve_backward)(l, dz, below, samples);
      for (Index j = 0; also && below && j < samples * l.inputs; j++) below[j] += also[j];
    }
    dz = finished ? below : unactivated(layers[i - 1], below, samples);
  }
}
