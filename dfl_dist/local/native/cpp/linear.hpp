// The Linear layer: x [samples][input] and w [panel][input][output] -> y [samples][output].
#pragma once
#include "layer.hpp"

template <class In, class Out, bool HAS_BIAS> struct Linear : Layer<In, Out> {
  using Layer<In, Out>::Layer;
  static constexpr int INPUTS = In::CHANNELS, OUTPUTS = Out::CHANNELS;
  using W = Weights<INPUTS, 1, OUTPUTS, HAS_BIAS>;
  static constexpr int SIZE = W::SIZE, STRIP = 2 * LANES;
  // Inputs are taken in blocks, so that their part of x stays in the second cache, and of a panel in the first.
  static constexpr int BLOCK = INPUTS <= 1024 ? INPUTS : 240;
  static constexpr Index SCRATCH = Index(OUTPUTS + INPUTS) * STRIP;  // dy and dx as [feature][STRIP samples]

  template <bool INWARD> static void convert(real* weight, real* bias, real* w) {
    W::template convert<INWARD>(weight, bias, w);
  }

  COMPILED_ONCE static void forward(const real* w, const real* x, real* y, const Pass& pass) {
    const int samples = pass.samples;
    for (int input = 0; input < INPUTS; input += BLOCK)
      in_panels<OUTPUTS>([&](auto width, int first) {
        constexpr int WIDTH = decltype(width)::value;
        in_parts<tallest_tile(WIDTH)>(0, samples, [=](auto height, Index s) {
          Tile<height, WIDTH> tile;
          tile.template add<In::SIZE, 1, WIDTH * LANES>(
              x + s * In::SIZE + input, w + first * INPUTS + input * WIDTH * LANES, least(BLOCK, INPUTS - input));
          tile.each([&](Index i, int j, Vector sum) INLINED {
            real* const result = y + (s + i) * Out::SIZE + first + j;
            store(result, input ? load(result) + sum : W::biased(w, first + j, sum));
          });
        });
      });
  }

  template <bool NEEDS_DX>
  static void backward(const real* w, const real* x, const real* dy, real* dx, Target to, const Pass& pass) {
    const int samples = pass.samples;
    if constexpr (NEEDS_DX)
      for (int s = 0; s < samples; s += STRIP) {
        const int count = least(STRIP, samples - s);
        if (count > LANES) input_gradient<2>(w, dy + s * Out::SIZE, dx + s * In::SIZE, count, pass.scratch);
        else input_gradient<1>(w, dy + s * Out::SIZE, dx + s * In::SIZE, count, pass.scratch);
      }
    if (to.values) weight_gradient(x, dy, samples, to);
  }

  // Here the vectors run over samples, since transposing a batch costs less than transposing the weights.
  template <int WIDTH>
  COMPILED_ONCE static void input_gradient(const real* w, const real* dy, real* dx, int samples, real* from) {
    real* const result = from + OUTPUTS * STRIP;
    if (samples % LANES) clear(from, OUTPUTS * STRIP);
    transpose_rows(samples, OUTPUTS, {dy, Out::SIZE}, {from, STRIP});
    in_even_parts<INPUTS, tallest_tile(WIDTH)>([=](auto height, int input) {
      Tile<height, WIDTH> tile;
      in_panels<OUTPUTS>([&](auto width, int first) INLINED {
        constexpr int COLUMNS = decltype(width)::value * LANES;
        tile.template add<COLUMNS, 1, STRIP>(w + first * INPUTS + input * COLUMNS, from + first * STRIP,
                                             least(COLUMNS, OUTPUTS - first));
      });
      tile.each([&](Index i, int j, Vector sum) INLINED { store(result + (input + i) * STRIP + j, sum); });
    });
    for (int s = 0; s < samples; s++) store(dx + s * In::SIZE + In::PIXEL - LANES, Vector{});
    transpose_rows(INPUTS, samples, {result, STRIP}, {dx, In::SIZE});
  }

  COMPILED_ONCE static void weight_gradient(const real* x, const real* dy, int samples, Target to) {
    for (int input = 0; input + BLOCK <= INPUTS; input += BLOCK) put_block<BLOCK>(x, dy, input, samples, to);
    if constexpr (INPUTS % BLOCK) put_block<INPUTS % BLOCK>(x, dy, INPUTS / BLOCK * BLOCK, samples, to);
    if constexpr (HAS_BIAS) put_bias_gradient<Out>(dy, samples, to + W::BIAS);
  }

  // The gradient's rows for COUNT inputs, from `block` on.
  template <int COUNT> static void put_block(const real* x, const real* dy, int block, int samples, Target to) {
    in_panels<OUTPUTS>([&](auto width, int first) {
      constexpr int WIDTH = decltype(width)::value, COLUMNS = WIDTH * LANES;
      in_even_parts<COUNT, tallest_tile(WIDTH)>([=](auto height, int input) INLINED {
        const Target part = to + (first * INPUTS + (block + input) * COLUMNS);
        prefetch<decltype(height)::value * COLUMNS>(part.values);
        Tile<height, WIDTH> tile;
        tile.template add<1, In::SIZE, Out::SIZE>(x + block + input, dy + first, samples);
        if (part.kind == Target::FIRST_PART) tile.put(part.values, COLUMNS, false);
        else tile.each([&](Index i, int j, Vector g) INLINED { part.add(i * COLUMNS + j, g); });
      });
    });
  }
};
