// Multiply-adds that wait for nothing: the most arithmetic that one core can do.
typedef float Vector __attribute__((vector_size(4 * LANES)));

enum { kChains = 12 };  // enough to hide each one's delay, and few enough for the registers

// Returns how many floating-point operations it made.
double multiply_add(long trips, volatile float *numbers) {
  Vector sums[kChains], scale = numbers[0] - (Vector){}, shift = numbers[1] - (Vector){};
  for (int i = 0; i < kChains; i++) sums[i] = numbers[0] - (Vector){};
  for (long trip = 0; trip < trips; trip++)
    for (int i = 0; i < kChains; i++) sums[i] = sums[i] * scale + shift;
  for (int i = 1; i < kChains; i++) sums[0] += sums[i];
  for (int i = 0; i < LANES; i++) numbers[2] += sums[0][i];
  return 2.0 * LANES * kChains * trips;
}
