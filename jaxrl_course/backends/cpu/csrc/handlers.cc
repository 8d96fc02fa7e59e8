// The functions that XLA calls. Threads share out the runs or, if there is one, its samples.
#include "call.h"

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

std::vector<Layer> layers_of(ffi::Span<const Index> table) {
  std::vector<Layer> layers(table.size() * sizeof(Index) / sizeof(Shape));
  for (size_t i = 0; i < layers.size(); i++) {
    Shape shape;
    std::memcpy(&shape, table.begin() + i * sizeof(Shape) / sizeof(Index), sizeof shape);
    Index patches = shape.kind == kConvolution ? shape.outputs / shape.width : 0;
    layers[i] = {shape, {}, {}, {}, {}, scratch(i, kPatches, patches * shape.height)};
  }
  return layers;
}

// Calls `body(first, count)` for each block in one of `parts` equal parts of the samples.
template <typename Body>
void for_blocks(Index samples, Index part, Index parts, Body body) {
  Index end = samples * (part + 1) / parts;
  for (Index first = samples * part / parts; first < end; first += kBlock)
    body(first, std::min(kBlock, end - first));
}

// (x, weights, bias, weights, bias, ...) -> the last layer's output, or every layer's.
ffi::Error forward(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                   Index lanes, Index runs, Index threads, ffi::Span<const Index> table) {
  const Kernels &kernels = kernels_for(lanes);
  std::vector<Array> arrays = arrays_of(args, rets, runs);
  Index depth = args.size() / 2, dropped = depth - rets.size(), parts = runs > 1 ? 1 : threads;
  const Array &x = arrays[0], *params = &x + 1, *outputs = params + 2 * depth;

  share(pool, threads, runs * parts, [&](Index task) {
    std::vector<Layer> layers = layers_of(table);
    Index run = task / parts, samples = x.size / layers[0].inputs;
    for_blocks(samples, task % parts, parts, [&](Index first, Index count) {
      for (Index i = 0; i < depth; i++) {
        Layer &l = layers[i];
        l.weights = params[2 * i].of(run), l.bias = params[2 * i + 1].of(run);
        l.x = i ? layers[i - 1].y : x.of(run) + first * l.inputs;
        l.y = i < dropped ? scratch(i, kValues, count * l.outputs)
                          : outputs[i - dropped].of(run) + first * l.outputs;
        kernels.forward(l, count);
      }
    });
  });
  return ffi::Error::Success();
}

// (x, the parameters, every layer's output, the last one's gradient)
//   -> (the gradient of x, if `of_x`; then those of the parameters, if `of_params`).
ffi::Error backward(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                    Index lanes, Index runs, Index threads, ffi::Span<const Index> table, bool of_x,
                    bool of_params) {
  const Kernels &kernels = kernels_for(lanes);
  std::vector<Array> arrays = arrays_of(args, rets, runs);
  Index depth = args.size() / 3, parts = runs > 1 ? 1 : threads;
  const Array &x = arrays[0], *params = &x + 1, *outputs = params + 2 * depth;
  const Array &dy = outputs[depth], *dx = &dy + 1, *dparams = dx + of_x;

  // Each part after the first has sums of its own, which are added in order at the end. The result
  // is then the same whichever thread took which part.
  std::vector<float *> shares(of_params && parts > 1 ? 2 * depth : 0);
  for (size_t i = 0; i < shares.size(); i++)
    shares[i] = scratch(i, kShares, (parts - 1) * dparams[i].size);
  auto zeroed_sum = [&](Index i, Index run, Index part) {
    float *sum = part ? shares[i] + (part - 1) * dparams[i].size : dparams[i].of(run);
    std::fill_n(sum, dparams[i].size, 0.0f);
    return sum;
  };

  share(pool, threads, runs * parts, [&](Index task) {
    std::vector<Layer> layers = layers_of(table);
    std::vector<Gradients> gradients(depth);
    Index run = task / parts, part = task % parts, samples = x.size / layers[0].inputs;
    for (Index i = 0; i < depth; i++) {
      Layer &l = layers[i];
      Gradients &d = gradients[i];
      l.weights = params[2 * i].of(run);
      d.inner = scratch(i, kValues, std::min(kBlock, samples) * l.outputs);
      if (l.kind != kNorm && (i || of_x)) {
        d.transposed = scratch(i, kTransposed, l.height * l.width);
        kernels.transpose(l.weights, d.transposed, l.height, l.width);
      }
      if (of_params)
        d.weights = zeroed_sum(2 * i, run, part), d.bias = zeroed_sum(2 * i + 1, run, part);
    }
    for_blocks(samples, part, parts, [&](Index first, Index count) {
      for (Index i = depth - 1; i >= 0; i--) {
        Layer &l = layers[i];
        Gradients &d = gradients[i];
        l.x = (i ? outputs[i - 1] : x).of(run) + first * l.inputs;
        l.y = outputs[i].of(run) + first * l.outputs;
        d.y = i + 1 < depth ? d.inner : dy.of(run) + first * l.outputs;
        d.x = i ? gradients[i - 1].inner : of_x ? dx->of(run) + first * l.inputs : nullptr;
        kernels.backward(l, d, count);
      }
    });
  });

  for (size_t i = 0; i < shares.size(); i++)
    for (Index part = 1, size = dparams[i].size; part < parts; part++)
      for (Index j = 0; j < size; j++) dparams[i].data[j] += shares[i][(part - 1) * size + j];
  return ffi::Error::Success();
}

// (parameters, first moments, second moments, gradients, steps taken, step size, [largest norm])
//   -> the first three, in the same memory, and the gradient's norm.
ffi::Error adam(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets, Index lanes,
                Index runs, Index threads, double first_decay, double second_decay,
                double epsilon) {
  const Kernels &kernels = kernels_for(lanes);
  std::vector<Array> arrays = arrays_of(args, rets, runs);
  size_t leaves = rets.size() / 3;
  const Array *gradients = &arrays[3 * leaves], *numbers = gradients + leaves;
  const Array *params = &arrays[args.size()], *first = params + leaves, *second = first + leaves;

  for (Index run = 0; run < runs; run++) {
    float scale = 1, count = *numbers[0].of(run) + 1, step_size = *numbers[1].of(run);
    float squares = 0;
    for (size_t i = 0; i < leaves; i++)
      squares += kernels.sum_of_squares(gradients[i].of(run), gradients[i].size);
    float norm = *arrays.back().of(run) = std::sqrt(squares);
    if (args.size() > 4 * leaves + 2) {
      scale = *numbers[2].of(run) / (norm + 1e-12f);
      scale = scale > 1 ? 1 : scale;
    }
    AdamStep step = {scale, float(epsilon),
                     float(first_decay), float(1 - first_decay),
                     float(second_decay), float(1 - second_decay),
                     step_size / (1 - std::pow(float(first_decay), count)),
                     1 / std::sqrt(1 - std::pow(float(second_decay), count))};
    share(pool, threads, leaves, [&](Index i) {
      kernels.adam(step, gradients[i].of(run), params[i].of(run), first[i].of(run),
                   second[i].of(run), params[i].size);
    });
  }
  return ffi::Error::Success();
}

auto over_runs() {
  auto arrays = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets();
  return std::move(arrays).Attr<Index>("lanes").Attr<Index>("runs").Attr<Index>("threads");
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
