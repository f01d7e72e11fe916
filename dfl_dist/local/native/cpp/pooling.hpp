// Max and average pooling: x [samples][In] -> y [samples][Out].
#pragma once
#include "layer.hpp"
#include "windows.hpp"

// As in torch, the first of equal values wins, and a NaN is passed on.
INLINED inline Wholes beats(Vector value, Vector best) { return Wholes((value > best) | (value != value)); }

// Calls visit(offset in In) for each pixel of one window.
template <class In, class Down, class Across, class Visit>
INLINED inline void each_in_window(int row, int column, Visit visit) {
  for (int y = Down::begin(row); y < Down::end(row); y++)
    for (int x = Across::begin(column); x < Across::end(column); x++) visit(In::at(y, x));
}

// The largest value(offset in In) of a window, and that offset.
template <class In, class Down, class Across, class Value>
INLINED inline std::pair<Vector, Wholes> largest(int row, int column, Value value) {
  const int first = In::at(Down::begin(row), Across::begin(column));
  Vector best = value(first);
  Wholes place = Wholes{} + first;
  each_in_window<In, Down, Across>(row, column, [&](int pixel) INLINED {
    const Vector candidate = value(pixel);
    const Wholes wins = beats(candidate, best);
    best = wins ? candidate : best;
    place = wins ? Wholes{} + pixel : place;
  });
  return {best, place};
}

// Gives each pixel of each window its share(offset in Out, offset in In, row, column) of the gradient.
template <class In, class Out, class Down, class Across, class Share>
INLINED inline void spread(real* dx, Share share) {
  constexpr bool ONCE = Down::TILES && Across::TILES;
  if (!ONCE) clear(dx, In::SIZE);
  each_vector<Out>([&](int row, int column, int c, int at) INLINED {
    each_in_window<In, Down, Across>(row, column, [&](int pixel) INLINED {
      const Vector part = share(at, pixel, row, column);
      store(dx + pixel + c, ONCE ? part : load(dx + pixel + c) + part);
    });
  });
}

template <class In, class Out, class Down, class Across> struct MaxPool : Layer<In, Out> {
  Buffer<Whole> winners;  // for each output, the offset of the pixel that it took

  explicit MaxPool(Capacity capacity) : Layer<In, Out>(capacity), winners(capacity.samples * Out::SIZE) {}

  COMPILED_ONCE void forward(const real*, const real* x, real* y, const Pass& pass) {
    Whole* places = winners;
    for (int s = 0; s < pass.samples; s++, x += In::SIZE, y += Out::SIZE, places += Out::SIZE)
      each_vector<Out>([=](int row, int column, int c, int at) INLINED {
        const auto [best, place] =
            largest<In, Down, Across>(row, column, [=](int pixel) INLINED { return load(x + pixel + c); });
        store(y + at, best);
        store(places + at, place);
      });
  }

  template <bool>
  COMPILED_ONCE void backward(const real*, const real*, const real* dy, real* dx, Target, const Pass& pass) {
    const Whole* places = winners;
    for (int s = 0; s < pass.samples; s++, dy += Out::SIZE, dx += In::SIZE, places += Out::SIZE)
      spread<In, Out, Down, Across>(dx, [=](int at, int pixel, int, int)
                                            INLINED { return load(places + at) == pixel ? load(dy + at) : Vector{}; });
  }
};

template <class In, class Out, class Down, class Across> struct AveragePool : Layer<In, Out> {
  using Layer<In, Out>::Layer;

  static real divisor(int row, int column) { return Down::divisor(row) * Across::divisor(column); }

  COMPILED_ONCE static void forward(const real*, const real* x, real* y, const Pass& pass) {
    for (int s = 0; s < pass.samples; s++, x += In::SIZE, y += Out::SIZE)
      each_vector<Out>([=](int row, int column, int c, int at) INLINED {
        Vector sum = {};
        each_in_window<In, Down, Across>(row, column, [&](int pixel) INLINED { sum += load(x + pixel + c); });
        store(y + at, sum / divisor(row, column));
      });
  }

  template <bool>
  COMPILED_ONCE static void backward(const real*, const real*, const real* dy, real* dx, Target, const Pass& pass) {
    for (int s = 0; s < pass.samples; s++, dy += Out::SIZE, dx += In::SIZE)
      spread<In, Out, Down, Across>(
          dx, [=](int at, int, int row, int column) INLINED { return load(dy + at) / divisor(row, column); });
  }
};
