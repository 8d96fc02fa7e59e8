// The functions that XLA calls.
#include "stack_calls.h"

// The widest vectors that this processor and its operating system support, in floats.
extern "C" __attribute__((visibility("default"))) int widest_lanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi"))
    return __builtin_cpu_supports("avx512f") ? 16 : 8;
#endif
  return 4;
}

namespace {

const Kernels &kernels_for(Index lanes) {
#if defined(__x86_64__)
  lanes = std::min<Index>(lanes, widest_lanes());  // A cached program may be another machine's.
  if (lanes == 16) return kAvx512;
  if (lanes == 8) return kAvx2;
#endif
  return kPortable;
}

// A GRU's arguments are (inputs, first states, done, weights, bias). Its values: (states, gates).
// Calls `body(gru, run, share, first env)` for each block of a share's environments.
template <typename Body>
void for_sequences(Call &call, Numbers table, Array states, Array gates, const Body &body) {
  const std::vector<Array> &args = call.args;
  Index steps = table[0], envs = table[1], size = table[2];
  call.for_shares(envs, [&](Index run, Index share, Index first, Index end) {
    Scratch scratch;
    Gru gru = {steps, 0, envs, size};
    gru.weights = args[3].of(run), gru.bias = args[4].of(run);
    gru.scratch = scratch.take(kGruRows * 4 * size);
    gru.transposed = scratch.strips(3 * size, size);
    do {
      gru.envs = std::min(kGruRows, end - first);
      gru.inputs = args[0].of(run, first * 3 * size), gru.first = args[1].of(run, first * size);
      gru.done = args[2].of(run, first);
      gru.states = states.of(run, first * size), gru.gates = gates.of(run, first * 4 * size);
      body(gru, run, share, first);
    } while ((first += kGruRows) < end);
  });
}

void gru_forward(Call call, Numbers table) {
  Array gates = call.results.size() > 1 ? call.results[1] : Array{};
  for_sequences(call, table, call.results[0], gates,
                [&](Gru &gru, auto...) { call.kernels.gru_forward(gru); });
}

// (the arguments, the values, the states' gradient) -> the gradients of all but `done`.
void gru_backward(Call call, Numbers table, Numbers) {
  Sums sums(call, &call.results[2], 2);
  Array states = call.args[5], gates = call.args[6], dstates = call.args[7];
  for_sequences(call, table, states, gates, [&](Gru &gru, Index run, Index share, Index first) {
    if (!gru.dweights)
      gru.dweights = sums.zeroed(0, run, share), gru.dbias = sums.zeroed(1, run, share);
    gru.dstates = dstates.of(run, first * gru.size);
    gru.dinputs = call.results[0].of(run, first * 3 * gru.size);
    gru.dfirst = call.results[1].of(run, first * gru.size);
    if (gru.envs) call.kernels.gru_backward(gru);
  });
}

// (parameters, first moments, second moments, gradients, steps taken, step size, [largest norm])
//   -> the first three, in the same memory, and the gradient's norm.
void adam(Call call, double first_decay, double second_decay, double epsilon) {
  size_t leaves = call.results.size() / 3;
  const Array *gradients = &call.args[3 * leaves], *numbers = gradients + leaves;
  const Array *params = &call.results[0], *first = params + leaves, *second = first + leaves;

  for (Index run = 0; run < call.runs; run++) {
    float scale = 1, count = *numbers[0].of(run) + 1, step_size = *numbers[1].of(run);
    float squares = 0;
    for (size_t i = 0; i < leaves; i++)
      squares += call.kernels.sum_of_squares(gradients[i].of(run), gradients[i].size);
    float norm = *call.results.back().of(run) = std::sqrt(squares);
    if (call.args.size() > 4 * leaves + 2) {
      scale = *numbers[2].of(run) / (norm + 1e-12f);
      scale = scale > 1 ? 1 : scale;
    }
    AdamStep step = {scale, float(epsilon),
                     float(first_decay), float(1 - first_decay),
                     float(second_decay), float(1 - second_decay),
                     step_size / (1 - std::pow(float(first_decay), count)),
                     1 / std::sqrt(1 - std::pow(float(second_decay), count))};
    call.in_parallel(leaves, [&](Index i) {
      call.kernels.adam(step, gradients[i].of(run), params[i].of(run), first[i].of(run),
                        second[i].of(run), params[i].size);
    });
  }
}

// `Function`, as XLA calls it.
template <auto Function, typename... Settings>
ffi::Error from_xla(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                    Index lanes, Index runs, Index threads, Settings... settings) {
  auto array = [runs](ffi::AnyBuffer buffer) {
    return Array{static_cast<float *>(buffer.untyped_data()), Index(buffer.element_count()) / runs};
  };
  Call call = {pool, kernels_for(lanes), runs, threads};
  call.args.reserve(args.size()), call.results.reserve(rets.size());
  for (size_t i = 0; i < args.size(); i++) call.args.push_back(array(*args.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < rets.size(); i++)
    call.results.push_back(array(**rets.get<ffi::AnyBuffer>(i)));
  Function(std::move(call), settings...);
  return ffi::Error::Success();
}

auto over_runs() {
  auto arrays = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets();
  return std::move(arrays).Attr<Index>("lanes").Attr<Index>("runs").Attr<Index>("threads");
}
auto forwards() { return over_runs().Attr<Numbers>("table"); }
auto backwards() { return forwards().Attr<Numbers>("wanted"); }

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_layers_forward, (from_xla<forward, Numbers>), forwards());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_layers_backward, (from_xla<backward, Numbers, Numbers>),
                              backwards());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_gru_forward, (from_xla<gru_forward, Numbers>), forwards());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_gru_backward, (from_xla<gru_backward, Numbers, Numbers>),
                              backwards());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxrl_adam, (from_xla<adam, double, double, double>),
    over_runs().Attr<double>("first_decay").Attr<double>("second_decay").Attr<double>("epsilon"));
#pragma GCC visibility pop
