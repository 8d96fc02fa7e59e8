// The functions that XLA calls. Each loops over `runs`, which is the leading axes of every array.
#include <algorithm>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// The widest vectors that this processor and its operating system support, in floats.
extern "C" __attribute__((visibility("default"))) int widest_lanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

namespace {

// Samples go through all the layers this many at a time, and so stay in the cache.
constexpr Index kBlock = 128;

const Kernels &kernels_for(Index lanes) {
#if defined(__x86_64__)
  lanes = std::min<Index>(lanes, widest_lanes());  // A cached program may be another machine's.
  if (lanes == 16) return kAvx512;
  if (lanes == 8) return kAvx2;
#endif
  return kPortable;
}

// An argument or a result, seen as one stretch of floats for each run.
struct Array {
  float *data;
  Index size;
  Array(const ffi::AnyBuffer &buffer, Index runs)
      : data(static_cast<float *>(buffer.untyped_data())), size(buffer.element_count() / runs) {}
  float *of(Index run) const { return data + run * size; }
};

// The arguments, and then the results.
const std::vector<Array> &arrays_of(ffi::RemainingArgs args, ffi::RemainingRets rets, Index runs) {
  thread_local std::vector<Array> arrays;
  arrays.clear();
  for (size_t i = 0; i < args.size(); i++) arrays.emplace_back(*args.get<ffi::AnyBuffer>(i), runs);
  for (size_t i = 0; i < rets.size(); i++) arrays.emplace_back(**rets.get<ffi::AnyBuffer>(i), runs);
  return arrays;
}

// Working memory. Each thread keeps its own, which only grows.
float *room(size_t slot, Index floats) {
  struct alignas(64) Line {
    float floats[16];
  };
  thread_local std::vector<std::vector<Line>> slots;
  if (slots.size() <= slot) slots.resize(slot + 1);
  if (Index(slots[slot].size()) * 16 < floats) slots[slot].resize((floats + 15) / 16);
  return reinterpret_cast<float *>(slots[slot].data());
}

std::vector<Layer> layers_of(ffi::Span<const Index> table) {
  std::vector<Layer> layers(table.size() * sizeof(Index) / sizeof(Shape));
  for (size_t i = 0; i < layers.size(); i++) {
    Shape shape;
    std::memcpy(&shape, table.begin() + i * sizeof(Shape) / sizeof(Index), sizeof shape);
    Index patches = shape.kind == kConvolution ? shape.outputs / shape.width : 0;
    layers[i] = {shape, {}, {}, {}, {}, room(3 * i, patches * shape.height)};
  }
  return layers;
}

// (x, weights, bias, weights, bias, ...) -> the last layer's output, or every layer's.
ffi::Error forward(ffi::RemainingArgs args, ffi::RemainingRets rets, Index lanes, Index runs,
                   ffi::Span<const Index> table) {
  const Kernels &kernels = kernels_for(lanes);
  const std::vector<Array> &arrays = arrays_of(args, rets, runs);
  std::vector<Layer> layers = layers_of(table);
  Index depth = layers.size(), samples = arrays[0].size / layers[0].inputs;
  Index dropped = depth - rets.size();
  const Array *params = &arrays[1], *outputs = params + 2 * depth;
  for (Index i = 0; i < dropped; i++)
    layers[i].y = room(3 * i + 1, std::min(kBlock, samples) * layers[i].outputs);

  for (Index run = 0; run < runs; run++)
    for (Index first = 0; first < samples; first += kBlock)
      for (Index i = 0; i < depth; i++) {
        Layer &l = layers[i];
        l.weights = params[2 * i].of(run), l.bias = params[2 * i + 1].of(run);
        l.x = i ? layers[i - 1].y : arrays[0].of(run) + first * l.inputs;
        if (i >= dropped) l.y = outputs[i - dropped].of(run) + first * l.outputs;
        kernels.forward(l, std::min(kBlock, samples - first));
      }
  return ffi::Error::Success();
}

// (x, the parameters, every layer's output, the last one's gradient)
//   -> (the gradient of x, if `of_x`; then those of the parameters, if `of_params`).
ffi::Error backward(ffi::RemainingArgs args, ffi::RemainingRets rets, Index lanes, Index runs,
                    ffi::Span<const Index> table, bool of_x, bool of_params) {
  const Kernels &kernels = kernels_for(lanes);
  const std::vector<Array> &arrays = arrays_of(args, rets, runs);
  std::vector<Layer> layers = layers_of(table);
  Index depth = layers.size(), samples = arrays[0].size / layers[0].inputs;
  const Array *params = &arrays[1], *outputs = params + 2 * depth, *dy = outputs + depth;
  const Array *dx = dy + 1, *dparams = dx + of_x;
  std::vector<Gradients> gradients(depth);
  for (Index i = 0; i < depth; i++)
    gradients[i].inner = room(3 * i + 1, std::min(kBlock, samples) * layers[i].outputs);

  for (Index run = 0; run < runs; run++) {
    for (Index i = 0; i < depth; i++) {
      Layer &l = layers[i];
      Gradients &d = gradients[i];
      l.weights = params[2 * i].of(run);
      if (l.kind != kNorm && (i || of_x)) {
        float *transposed = room(3 * i + 2, l.height * l.width);
        kernels.transpose(l.weights, transposed, l.height, l.width);
        d.transposed = transposed;
      }
      if (of_params) {
        d.weights = dparams[2 * i].of(run), d.bias = dparams[2 * i + 1].of(run);
        std::fill_n(d.weights, l.height * l.width, 0.0f);
        std::fill_n(d.bias, l.width, 0.0f);
      }
    }
    for (Index first = 0; first < samples; first += kBlock)
      for (Index i = depth - 1; i >= 0; i--) {
        Layer &l = layers[i];
        Gradients &d = gradients[i];
        l.x = (i ? outputs[i - 1] : arrays[0]).of(run) + first * l.inputs;
        l.y = outputs[i].of(run) + first * l.outputs;
        d.y = i + 1 < depth ? d.inner : dy->of(run) + first * l.outputs;
        d.x = i ? gradients[i - 1].inner : of_x ? dx->of(run) + first * l.inputs : nullptr;
        kernels.backward(l, d, std::min(kBlock, samples - first));
      }
  }
  return ffi::Error::Success();
}

// (parameters, first moments, second moments, gradients, steps taken, step size, [largest norm])
//   -> the first three, in the same memory.
ffi::Error adam(ffi::RemainingArgs args, ffi::RemainingRets rets, Index lanes, Index runs,
                double first_decay, double second_decay, double epsilon) {
  const Kernels &kernels = kernels_for(lanes);
  const std::vector<Array> &arrays = arrays_of(args, rets, runs);
  size_t leaves = rets.size() / 3;
  const Array *gradients = &arrays[3 * leaves], *numbers = gradients + leaves;
  const Array *params = &arrays[args.size()], *first = params + leaves, *second = first + leaves;

  for (Index run = 0; run < runs; run++) {
    float scale = 1, count = *numbers[0].of(run) + 1, step_size = *numbers[1].of(run);
    if (args.size() > 4 * leaves + 2) {
      float squares = 0;
      for (size_t i = 0; i < leaves; i++)
        squares += kernels.sum_of_squares(gradients[i].of(run), gradients[i].size);
      scale = *numbers[2].of(run) / (std::sqrt(squares) + 1e-12f);
      scale = scale > 1 ? 1 : scale;
    }
    AdamStep step = {scale, float(epsilon),
                     float(first_decay), float(1 - first_decay),
                     float(second_decay), float(1 - second_decay),
                     step_size / (1 - std::pow(float(first_decay), count)),
                     1 / std::sqrt(1 - std::pow(float(second_decay), count))};
    for (size_t i = 0; i < leaves; i++)
      kernels.adam(step, gradients[i].of(run), params[i].of(run), first[i].of(run),
                   second[i].of(run), params[i].size);
  }
  return ffi::Error::Success();
}

auto over_runs() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<Index>("lanes").Attr<Index>("runs");
}
auto over_layers() { return over_runs().Attr<ffi::Span<const Index>>("table"); }

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_forward, forward, over_layers());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_backward, backward,
                              over_layers().Attr<bool>("of_x").Attr<bool>("of_params"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxrl_adam, adam,
    over_runs().Attr<double>("first_decay").Attr<double>("second_decay").Attr<double>("epsilon"));
#pragma GCC visibility pop
