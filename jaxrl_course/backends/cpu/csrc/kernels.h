// What the handlers ask of the kernels, which are built once for each vector width.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

using Index = std::int64_t;

// In the order of KINDS and ACTIVATIONS in native_layers.py.
enum Kind : Index { kDense, kNorm, kConvolution };
enum Activation : Index { kNone, kRelu, kTanh, kElu, kSwish, kGelu };

// The others have a slope that their output gives.
inline bool saves_slopes(Activation activation) { return activation >= kSwish; }

// One row of the table that `describe` makes in native_layers.py.
struct Shape {
  Kind kind;
  Activation activation;
  Index skip;             // it adds the input of the block of this many layers that it ends
  Index inputs, outputs;  // numbers for one sample
  Index height, width;    // of the weights as a matrix
  // A convolution's filter has `lines` of `line` numbers, `image_line` apart in the image.
  Index lines, line, image_line;
  Index down, across, step_down, step_across;  // how many patches there are, and how far apart
};

// Where a product keeps its strips of a transposed matrix, if it will need them again.
struct Strips {
  float *data;
  bool ready;
};

// One layer's arrays for a block of samples. All are dense and row-major.
struct Layer : Shape {
  const float *weights, *bias, *x;
  float *y, *slopes;
  float *patches;  // room for `kPatches` of a convolution's
  // Only for the backward pass. A null pointer marks a gradient that nobody wants.
  float *dz;  // room for the gradient before the activation
  float *dweights, *dbias;
  bool adds;  // `dweights` already holds earlier samples' sum; `dbias` always does
  Strips transposed;
};

constexpr Index kPatches = 120, kPadding = 16;  // floats after a patch, and after other scratch

// Some columns of a network's input, or of its gradient, for a block of samples.
struct Part {
  float *data;
  Index width;
};

// A GRU's arrays for a block of environments. Steps are `all_envs` rows apart.
struct Gru {
  Index steps, envs, all_envs, size;
  const float *inputs, *first, *done, *weights, *bias;
  float *states, *gates;  // `gates` is null unless a backward pass will follow
  float *scratch;         // room for `kGruRows` rows of 4 * `size`
  // Only for the backward pass. The last two are added to.
  const float *dstates;
  float *dinputs, *dfirst, *dweights, *dbias;
  Strips transposed;
};

constexpr Index kGruRows = 128;

struct AdamStep {
  float gradient_scale, epsilon;
  float first_decay, first_share, second_decay, second_share;  // a share is 1 - its decay
  float step_size, root_correction;  // with the two corrections for bias
};

struct Kernels {
  void (*join)(const Part *parts, Index count, Index samples, float *x);
  void (*gather)(const float *from, const Index *rows, Index count, Index width, float *to);
  void (*forward)(const Layer *layers, Index depth, Index samples);
  void (*backward)(Layer *layers, Index depth, Index samples, const float *dy, const Part *dx,
                   Index parts);
  void (*gru_forward)(const Gru &);
  void (*gru_backward)(Gru &);
  float (*sum_of_squares)(const float *x, Index count);
  void (*adam)(const AdamStep &, const float *gradient, float *params, float *first, float *second,
               Index count);
};

extern const Kernels kPortable, kAvx2, kAvx512;
