// The loss of one sample, and its gradient at the scores. It knows nothing of the layers.
// A loss gets all samples' labels and one sample's number. It returns its value, and writes `factor` times the
// gradient.
#pragma once
#include "vectors.hpp"

template <int CLASSES> struct CrossEntropy {
  const real* class_weights;  // null if all are 1

  double operator()(const real* scores, const void* labels, int64_t sample, real factor, real* gradient) const {
    const int64_t label = ((const int64_t*)labels)[sample];
    real top = scores[0];
    for (int c = 1; c < CLASSES; c++) top = scores[c] > top ? scores[c] : top;
    double others = 0;
    for (int c = 0; c < CLASSES; c++) {
      gradient[c] = std::exp(scores[c] - top);
      others += c == label ? 0 : gradient[c];
    }
    const double total = others + gradient[label], weight = class_weights ? class_weights[label] : 1;
    gradient[label] = -others;  // exact also where the label's probability rounds to 1
    for (int c = 0; c < CLASSES; c++) gradient[c] *= real(factor * weight / total);
    return weight * (std::log(total) - (scores[label] - top));
  }
};

// The mean of a term for each of a sample's targets, which are real numbers.
template <int TARGETS, real TERM(real score, real target, real& slope)> struct MeanOverTargets {
  explicit MeanOverTargets(const real*) {}  // there are no classes to weight

  double operator()(const real* scores, const void* labels, int64_t sample, real factor, real* gradient) const {
    double total = 0;
    for (int k = 0; k < TARGETS; k++) {
      total += TERM(scores[k], ((const real*)labels)[sample * TARGETS + k], gradient[k]);
      gradient[k] *= factor / TARGETS;
    }
    return total / TARGETS;
  }
};

inline real squared_error(real score, real target, real& slope) {
  slope = 2 * (score - target);
  return (score - target) * (score - target);
}

// For a negative logit both classes swap their roles, so that nothing overflows or cancels.
inline real binary_cross_entropy(real logit, real target, real& slope) {
  const real odds = std::exp(-std::abs(logit)), against = logit < 0 ? target : 1 - target;
  slope = (logit < 0 ? -1 : 1) * (against - odds / (1 + odds));
  return against * std::abs(logit) + std::log1p(odds);
}

// A single score is the logit of class 1 against class 0.
template <> struct CrossEntropy<1> {
  const real* class_weights;

  double operator()(const real* scores, const void* labels, int64_t sample, real factor, real* gradient) const {
    const int64_t label = ((const int64_t*)labels)[sample];
    const real weight = class_weights ? class_weights[label] : 1;
    const real loss = binary_cross_entropy(scores[0], label, gradient[0]);
    gradient[0] *= factor * weight;
    return weight * loss;
  }
};
