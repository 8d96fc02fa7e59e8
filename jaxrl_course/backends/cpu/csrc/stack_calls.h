// The two calls of a stack of layers. Samples go through all its layers a block at a time, and so
// stay in the cache.
#pragma once

#include "call.h"

constexpr Index kLargestBlock = 256, kFloatsInBlock = 1 << 22;

// A share's layers, and the place of their arrays among the call's arguments.
struct Stack {
  Call &call;
  Scratch scratch;
  std::vector<Layer> layers;
  std::vector<Part> parts;  // of the input
  Index block;
  float *joined = nullptr;

  static Index depth_of(Numbers table) { return table.size() * sizeof(Index) / sizeof(Shape); }

  static Index samples_of(const Call &call, Numbers table, Index parts) {
    Index floats = 0;
    for (Index i = 0; i < parts; i++) floats += call.args[i].size;
    return floats / table[offsetof(Shape, inputs) / sizeof(Index)];
  }

  Stack(Call &call, Numbers table, Index count, Index samples, Index run)
      : call(call), layers(depth_of(table)), parts(count), block(std::min(kLargestBlock, samples)) {
    for (size_t i = 0; i < layers.size(); i++) {
      Layer &l = layers[i];
      std::memcpy(&l, table.begin() + i * sizeof(Shape) / sizeof(Index), sizeof(Shape));
      l.weights = call.args[count + 2 * i].of(run), l.bias = call.args[count + 2 * i + 1].of(run);
      if (l.kind == kConvolution) l.patches = scratch.take(kPatches * (l.height + kPadding));
      if (block * l.outputs > kFloatsInBlock)
        block = std::max<Index>(1, kFloatsInBlock / l.outputs);
    }
    for (Index i = 0; i < count; i++) parts[i].width = call.args[i].size / samples;
    if (count > 1) joined = scratch.take(block * layers[0].inputs);
  }

  // Points the layers at the samples from `first` on. `values` are their outputs and slopes, from
  // the last layer back. Where those run out, a layer keeps the memory that it has.
  void point(const Array *values, const Array *end, Index run, Index first) {
    for (auto l = layers.rbegin(); l != layers.rend() && values < end; l++) {
      l->y = values++->of(run, first * l->outputs);
      if (saves_slopes(l->activation) && values < end)
        l->slopes = values++->of(run, first * l->outputs);
    }
    for (size_t i = 1; i < layers.size(); i++) layers[i].x = layers[i - 1].y;
    for (size_t i = 0; i < parts.size(); i++)
      parts[i].data = call.args[i].of(run, first * parts[i].width);
    layers[0].x = joined ? joined : parts[0].data;
  }

  void join(Index count) {
    if (joined) call.kernels.join(parts.data(), parts.size(), count, joined);
  }
};

// (the input's parts, weights, bias, weights, bias, ...) -> the last layer's output and, if a
// backward pass will follow, the other values that `Stack::point` names.
inline void forward(Call call, Numbers table) {
  Index depth = Stack::depth_of(table), parts = call.args.size() - 2 * depth;
  Index samples = Stack::samples_of(call, table, parts);
  const Array *values = call.results.data(), *after = values + call.results.size();
  call.for_shares(samples, [&](Index run, Index, Index first, Index end) {
    Stack stack(call, table, parts, samples, run);
    for (Index i = 0; i < depth - 1 && call.results.size() == 1; i++)
      stack.layers[i].y = stack.scratch.take(stack.block * stack.layers[i].outputs);
    for (; first < end; first += stack.block) {
      Index count = std::min(stack.block, end - first);
      stack.point(values, after, run, first), stack.join(count);
      call.kernels.forward(stack.layers.data(), depth, count);
    }
  });
}

// The input's gradient, which is zero for a sample whose output has none. SAC's actor learns from
// the smallest of its critics, so most samples are such, and only the others are worked on.
inline void backward_where_needed(Stack &stack, Index count, const float *dy,
                                  std::vector<Part> dx) {
  const Kernels &kernels = stack.call.kernels;
  std::vector<Layer> &layers = stack.layers;
  Index rows[kLargestBlock], needed = 0, outputs = layers.back().outputs;
  for (Index i = 0; i < count; i++) {
    rows[needed] = i;
    needed += std::any_of(dy + i * outputs, dy + (i + 1) * outputs, [](float g) { return g != 0; });
  }
  if (needed == count)
    return kernels.backward(&layers[0], layers.size(), count, dy, &dx[0], dx.size());

  Scratch scratch;
  auto only_needed = [&](const float *from, Index width) {
    float *to = scratch.take(count * width);
    kernels.gather(from, rows, needed, width, to);
    return to;
  };
  for (Layer &l : layers) {
    float *&saved = saves_slopes(l.activation) ? l.slopes : l.y;
    if (l.activation != kNone) saved = only_needed(saved, l.outputs);
    if (l.kind == kNorm) l.x = only_needed(l.x, l.inputs);
  }
  std::vector<Part> found = dx;
  for (Part &part : found) part.data = part.data ? scratch.take(count * part.width) : nullptr;
  kernels.backward(&layers[0], layers.size(), needed, only_needed(dy, outputs), &found[0],
                   dx.size());
  for (size_t j = 0; j < dx.size(); j++) {
    auto [to, width] = dx[j];
    if (to) std::fill_n(to, count * width, 0.0f);
    for (Index i = 0; to && i < needed; i++)
      for (Index k = 0; k < width; k++) to[rows[i] * width + k] = found[j].data[i * width + k];
  }
}

// (the arguments of `forward`, its results, the output's gradient) -> the wanted gradients.
inline void backward(Call call, Numbers table, Numbers wanted) {
  Index depth = Stack::depth_of(table), parts = wanted.size() - 2 * depth;
  Index samples = Stack::samples_of(call, table, parts);
  const Array *values = &call.args[wanted.size()], &dy = call.args.back();
  std::vector<Array> gradients = call.gradients(wanted);
  Sums sums(call, &gradients[parts], 2 * depth);
  call.for_shares(samples, [&](Index run, Index share, Index first, Index end) {
    Stack stack(call, table, parts, samples, run);
    for (Index i = 0; i < depth; i++) {
      Layer &l = stack.layers[i];
      l.dz = stack.scratch.take(stack.block * l.outputs);
      l.dweights = first < end ? sums.of(2 * i, run, share) : sums.zeroed(2 * i, run, share);
      l.dbias = sums.zeroed(2 * i + 1, run, share);
      if (l.kind == kConvolution || (l.kind == kDense && end - first > stack.block))
        l.transposed = stack.scratch.strips(l.width, l.height);
    }
    for (std::vector<Part> dx = stack.parts; first < end; first += stack.block) {
      Index count = std::min(stack.block, end - first);
      const float *of_output = dy.of(run, first * stack.layers.back().outputs);
      for (Index i = 0; i < parts; i++) dx[i].data = gradients[i].of(run, first * dx[i].width);
      stack.point(values, &dy, run, first);
      if (!wanted[parts]) {
        backward_where_needed(stack, count, of_output, dx);
        continue;
      }
      stack.join(count);
      call.kernels.backward(stack.layers.data(), depth, count, of_output, dx.data(), parts);
    }
  });
}
