// A GRU over whole sequences, as backends/gru.py defines it.
//
// A row of `inputs` has the input's share of the reset gate r, the update gate z and the candidate
// n. A row of `gates` has r, z, n, and the state's share of n before r scales it.
#pragma once

#include "product.h"

// The states that step `t` begins with: zeros where an episode has just ended.
void states_before(const Gru &g, Index t, float *to) {
  for (Index e = 0, row = (t - 1) * g.all_envs; e < g.envs; e++, row++, to += g.size)
    if (t && g.done[row])
      std::fill_n(to, g.size, 0.0f);
    else
      copy_padded(t ? g.states + row * g.size : g.first + e * g.size, to, g.size);
}

void gru_forward(const Gru &g) {
  const Index size = g.size;
  float *shares = g.scratch, *before = shares + kGruRows * 3 * size;
  for (Index t = 0; t < g.steps; t++) {
    states_before(g, t, before);
    multiply({g.envs, size, 3 * size, {before, size}, {g.weights, 3 * size}, shares});
    for (Index e = 0, row = t * g.all_envs; e < g.envs; e++, row++)
      for_vectors(size, [&](Index i, Index n) {
        const float *x = g.inputs + row * 3 * size + i, *h = shares + e * 3 * size + i;
        Vector reset = sigmoid_of(load(x, n) + load(h, n));
        Vector update = sigmoid_of(load(x + size, n) + load(h + size, n));
        Vector recalled = load(h + 2 * size, n) + load(g.bias + i, n);
        Vector candidate = tanh_of(load(x + 2 * size, n) + reset * recalled);
        Vector old = load(before + e * size + i, n);
        store(g.states + row * size + i, (1.0f - update) * candidate + update * old, n);
        if (!g.gates) return;
        float *gates = g.gates + row * 4 * size + i;
        store(gates, reset, n), store(gates + size, update, n);
        store(gates + 2 * size, candidate, n), store(gates + 3 * size, recalled, n);
      });
  }
}

// `dfirst` carries the state's gradient back through time. The weights' gradient waits until
// several steps' rows have gathered, since a product of few terms is slow.
void gru_backward(Gru &g) {
  const Index size = g.size;
  float *dshares = g.scratch, *before = dshares + kGruRows * 3 * size;
  std::fill_n(g.dfirst, g.envs * size, 0.0f);
  for (Index t = g.steps - 1, held = 0; t >= 0; t--) {
    states_before(g, t, before + held * size);
    for (Index e = 0, row = t * g.all_envs; e < g.envs; e++, row++)
      for_vectors(size, [&](Index i, Index n) {
        const float *gates = g.gates + row * 4 * size + i;
        float *dx = g.dinputs + row * 3 * size + i, *dh = dshares + (held + e) * 3 * size + i;
        float *carried = g.dfirst + e * size + i;
        Vector reset = load(gates, n), update = load(gates + size, n);
        Vector candidate = load(gates + 2 * size, n), recalled = load(gates + 3 * size, n);
        Vector old = load(before + (held + e) * size + i, n);
        Vector d =
            load(g.dstates + row * size + i, n) + (g.done[row] ? Vector{} : load(carried, n));
        Vector dcandidate = d * (1.0f - update) * (1.0f - candidate * candidate);
        Vector dreset = dcandidate * recalled * reset * (1.0f - reset);
        Vector dupdate = d * (old - candidate) * update * (1.0f - update);
        store(dx, dreset, n), store(dx + size, dupdate, n), store(dx + 2 * size, dcandidate, n);
        store(dh, dreset, n), store(dh + size, dupdate, n);
        store(dh + 2 * size, dcandidate * reset, n);
        store(g.dbias + i, load(g.dbias + i, n) + dcandidate * reset, n);
        store(carried, d * update, n);
      });
    multiply({g.envs, 3 * size, size, {dshares + held * 3 * size, 3 * size},
              {g.weights, 1, 3 * size}, g.dfirst, g.dfirst, nullptr, {}, &g.transposed});
    if (held += g.envs; t && held + g.envs <= kGruRows) continue;
    multiply(
        {size, held, 3 * size, {before, 1, size}, {dshares, 3 * size}, g.dweights, g.dweights});
    held = 0;
  }
}
