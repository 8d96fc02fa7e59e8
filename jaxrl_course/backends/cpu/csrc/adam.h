// Adam's step on one array, in place, and the sum that clipping needs.
#pragma once

#include "vectors.h"

float sum_of_squares(const float *x, Index count) {
  Vector totals[4] = {};  // One alone would wait for each addition to end.
  for (; count >= 4 * kLanes; count -= 4 * kLanes)
    for (Vector &total : totals) total += load(x) * load(x), x += kLanes;
  for_vectors(count, [&](Index i, Index n) { totals[0] += load(x + i, n) * load(x + i, n); });
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

void adam(const AdamStep &step, const float *gradient, float *params, float *first, float *second,
          Index count) {
  for_vectors(count, [=, s = step](Index i, Index n) {
    Vector g = load(gradient + i, n) * s.gradient_scale;
    Vector mean = s.first_decay * load(first + i, n) + s.first_share * g;
    Vector square = s.second_decay * load(second + i, n) + s.second_share * (g * g);
    store(first + i, mean, n);
    store(second + i, square, n);
    Vector direction = mean / (root(square) * s.root_correction + s.epsilon);
    store(params + i, load(params + i, n) - s.step_size * direction, n);
  });
}
