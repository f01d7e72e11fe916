// What only passes values on: sums, concatenation, reshaping and dropout.
#pragma once
#include "layer.hpp"

// y [samples][Out] = a [samples][A] + b [samples][B]
template <class A, class B, class Out> COMPILED_ONCE void add(const real* a, const real* b, real* y, int samples) {
  for (int s = 0; s < samples; s++, a += A::SIZE, b += B::SIZE, y += Out::SIZE)
    each_vector<Out>([=](int row, int column, int c, int at) INLINED {
      store(y + at, load(a + A::at(row, column) + c) + load(b + B::at(row, column) + c));
    });
}

// Copies COUNT channels of x [samples][In], from channel `from` on, to y [samples][Out], from channel `to` on.
template <class In, class Out, int COUNT>
COMPILED_ONCE void copy_channels(const real* x, int from, real* y, int to, int samples) {
  for (int s = 0; s < samples; s++, x += In::SIZE, y += Out::SIZE)
    for (int row = 0; row < Out::HEIGHT; row++)
      for (int column = 0; column < Out::WIDTH; column++) {
        real* const pixel = y + Out::at(row, column);
        std::memcpy(pixel + to, x + In::at(row, column) + from, COUNT * sizeof(real));
        if (to + COUNT == Out::CHANNELS) clear(pixel + Out::CHANNELS, Out::PIXEL - Out::CHANNELS);
      }
}

// One sample, from torch's order [channel][row][column] to the layout Of, or back.
template <class Of, bool INWARD> void reorder(real* flat, real* image) {
  auto pixel = [=](int i) { return image + Of::at(i / Of::WIDTH, i % Of::WIDTH); };
  for (int i = 0; INWARD && Of::CHANNELS % LANES && i < Of::PIXELS; i++) store(pixel(i) + Of::PIXEL - LANES, Vector{});
  if constexpr (Of::PIXELS == 1) convert_vector<INWARD>(flat, pixel(0), Of::CHANNELS);
  else if constexpr (INWARD) transpose(Of::CHANNELS, Of::PIXELS, Rows{flat, Of::PIXELS}, pixel);
  else transpose(Of::PIXELS, Of::CHANNELS, pixel, Rows{flat, Of::PIXELS});
}

// The same values in torch's order, under another shape.
template <class In, class Out> struct Reshape : Layer<In, Out> {
  using Layer<In, Out>::Layer;
  static constexpr Index SCRATCH = In::SIZE;

  COMPILED_ONCE static void forward(const real*, const real* x, real* y, const Pass& pass) {
    for (int s = 0; s < pass.samples; s++) {
      reorder<In, false>(pass.scratch, const_cast<real*>(x) + s * In::SIZE);
      reorder<Out, true>(pass.scratch, y + s * Out::SIZE);
    }
  }

  template <bool> static void backward(const real*, const real*, const real* dy, real* dx, Target, const Pass& pass) {
    Reshape<Out, In>::forward(nullptr, dy, dx, pass);
  }
};

// torch draws the masks, as [sample][channel][row][column], or as [sample][channel] if whole channels drop.
template <class In, class Out, bool BY_CHANNEL> struct Dropout : Layer<In, Out> {
  using Mask = Image<In::CHANNELS, BY_CHANNEL ? 1 : In::HEIGHT, BY_CHANNEL ? 1 : In::WIDTH>;
  static constexpr Index SCRATCH = Mask::SIZE;
  int number;
  real scale;

  Dropout(Capacity capacity, int number, double rate)
      : Layer<In, Out>(capacity), number(number), scale(1 / real(1 - rate)) {}

  template <class From, class To> COMPILED_ONCE void apply(const real* x, real* y, const Pass& pass) const {
    const bool drops = pass.kind != Pass::SCORING;
    for (int s = 0; s < pass.samples; s++, x += From::SIZE, y += To::SIZE) {
      const Index place = Index(pass.first + s) * Mask::CHANNELS * Mask::PIXELS;
      if (drops) reorder<Mask, true>(const_cast<real*>(pass.masks[number]) + place, pass.scratch);
      each_vector<To>([=, mask = pass.scratch, scale = scale](int row, int column, int c, int at) INLINED {
        const Vector value = load(x + From::at(row, column) + c);
        store(y + at, drops ? value * (load(mask + (BY_CHANNEL ? 0 : Mask::at(row, column)) + c) * scale) : value);
      });
    }
  }

  void forward(const real*, const real* x, real* y, const Pass& pass) const { apply<In, Out>(x, y, pass); }

  template <bool> void backward(const real*, const real*, const real* dy, real* dx, Target, const Pass& pass) const {
    apply<Out, In>(dy, dx, pass);
  }
};
