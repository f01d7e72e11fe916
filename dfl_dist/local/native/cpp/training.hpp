// Clients' whole local training, and a model's scores on many samples: the two calls that Python makes.
// source.py writes the Model, which calls the layers in order.
#pragma once
#include <pthread.h>

#include <atomic>
#include <new>

#include "layer.hpp"
#include "loss.hpp"
#include "samples.hpp"
#include "update.hpp"

// Mirrors `Shared` in interface.py: what is the same for all clients of a call.
struct Shared {
  const real* class_weights;
  real* frozen;                      // the weights that do not train, flat and in torch's order
  const std::atomic<int64_t>* stop;  // another thread sets it to end the training early
  int64_t threads;                   // that may share one client's batch
};
static_assert(std::atomic<int64_t>::is_always_lock_free);

// Mirrors `Client` in interface.py.
struct Client {
  real *start, *result;    // flat vectors in torch's order, which may be one and the same
  const int64_t* batches;  // steps × width sample numbers, with -1 after the end of a short batch
  const Crop* crops;       // one for each of those, or null
  int64_t steps, width;
  double lr;
  real* statistics;  // BatchNorm's, which change in place
  Terms terms;
  OptimizerState kept;  // all null or 0 where the optimizer starts afresh
  double loss;          // the result: the mean over the steps, or NaN if the weights are no longer finite
  // For samples that are read on demand; otherwise null. It is called before each `window` steps, with the first
  // one's number. It changes `Samples`, and those steps' `batches`, or returns false to end the training.
  bool (*load)(int64_t step, int64_t samples);
  int64_t window;
  // For a model with dropout; otherwise null. It fills `masks` for a step of so many samples, or returns false.
  bool (*draw)(int64_t step, int64_t samples);
  const real* const* masks;
};

// How many samples pass through the layers together: what a core's cache holds, and more where
// the weights are large, since each pass reads them all.
template <class Model> constexpr int samples_at_once() {
  const Index budget = 1024 * 1024 / sizeof(real) + Index(6) * (Model::SIZE + Model::FROZEN_SIZE);
  const Index fitting = budget / Model::ACTIVATIONS;
  return fitting < 8 ? 8 : fitting > MOST_SAMPLES ? MOST_SAMPLES : fitting / 8 * 8;
}

// In how many parts a batch passes through the layers, and the size of those.
template <class Model> int passes_for(int batch) {
  return Model::NEEDS_WHOLE_BATCH ? 1 : parts(batch, samples_at_once<Model>());
}
template <class Model> int capacity_for(int batch) {
  return least(batch, parts(batch, 8 * passes_for<Model>(batch)) * 8);
}

template <class Model> struct Frozen : Buffer<> {
  explicit Frozen(real* flat) : Buffer<>(Model::FROZEN_SIZE) {
    if (!out_of_memory) Model::convert_frozen(flat, *this);
  }
};

// What one thread needs to differentiate a part of a batch.
template <class Model, class Loss> struct Worker {
  const Samples& samples;
  const Client& client;
  Loss loss;
  Model model;
  Reader reader{samples};
  Buffer<> scratch{Model::SCRATCH}, gradient;
  Index loaded = -1;  // the place in `batches` of the samples that the model's inputs hold
  // The task: `factor` times the gradient of the summed loss at w, for the samples of `batches` from `first` on.
  const real* w = nullptr;
  Index first = 0;
  real factor = 0;
  Pass pass = {};
  Target to = {};
  double total = 0;  // that loss
  pthread_t thread = {};
  bool has_thread = false;

  Worker(const Samples& samples, const Shared& shared, const Client& client, int capacity, bool is_helper)
      : samples(samples),
        client(client),
        loss{shared.class_weights},
        model{Capacity{capacity, true}},
        gradient(is_helper * Model::SIZE) {}

  static void* work(void* worker) { return static_cast<Worker*>(worker)->differentiate(), nullptr; }

  void differentiate() {
    constexpr Index IN = Model::In::SIZE, OUT = Model::Out::SIZE;
    const int64_t* indices = client.batches + first;
    for (int s = 0; s < pass.samples && loaded != first; s++) {
      if (s + 2 < pass.samples) reader.prefetch(indices[s + 2]);
      reader.read(indices[s], client.crops ? client.crops + first + s : nullptr, model.inputs() + s * IN);
    }
    loaded = first, total = 0, pass.scratch = scratch;
    model.forward(w, pass);
    clear(model.slopes(), pass.samples * OUT);
    for (int s = 0; s < pass.samples; s++)
      total += loss(model.scores() + s * OUT, samples.labels, indices[s], factor, model.slopes() + s * OUT);
    model.backward(w, to, pass);
  }
};

template <class Model, class Loss> class Training {
  using Member = Worker<Model, Loss>;
  static constexpr int SIZE = Model::SIZE;

  // One of torch's flat vectors in the layers' layout. Without one it is null, or zeros if it is `needed`.
  struct Converted : Buffer<> {
    explicit Converted(real* vector, bool needed = false) : Buffer<>(vector || needed ? SIZE : 0) {
      if (vector && !out_of_memory) Model::template convert<true>(vector, *this);
    }
  };

  const Settings& settings;
  const Shared& shared;
  Client& client;
  const real* frozen;
  const int passes = passes_for<Model>(client.width), capacity = capacity_for<Model>(client.width);
  const int team_size = least(shared.threads, passes);
  // Plain SGD adds each layer's gradient straight into the weights.
  const bool direct = passes == 1 && !settings.clip_norm && !settings.has_state() && !client.terms.any();
  Buffer<Member> team{team_size};
  Buffer<> gradient{direct ? 0 : SIZE}, shifted{settings.rho ? SIZE : 0};
  Converted y{client.start}, correction{client.terms.correction}, anchor{client.terms.anchor}, mask{client.terms.mask};
  Converted direction_sum{client.terms.direction_sum}, trained{client.terms.trained};
  Converted first_moment{client.kept.first, settings.has_state()},
      second_moment{client.kept.second, settings.is_adam()};
  Converted first_share{client.kept.first_share}, second_share{client.kept.second_share};
  OptimizerState state{first_moment, second_moment, first_share, second_share, client.kept.steps};

  // Puts `factor` times the gradient of a batch's mean loss at w, and returns that loss. The parts of the batch
  // do not depend on the number of threads, and add up in their order, so the result does not either.
  double differentiate(const real* w, Index first, int count, real factor, Target to, decltype(Pass::kind) kind) {
    double total = 0;
    for (int done = 0; done < count && !*shared.stop;) {
      int busy = 0;
      for (; busy < team_size && done < count; busy++, done += capacity) {
        Member& member = team[busy];
        member.w = w, member.first = first + done, member.factor = factor / count;
        member.pass = {least(capacity, count - done), kind, nullptr, frozen, client.statistics, client.masks, done};
        member.to = busy ? Target{member.gradient, Target::FIRST_PART, 0} : to;
        member.has_thread = busy && !pthread_create(&member.thread, nullptr, Member::work, &member);
      }
      to.kind = Target::LATER_PART;
      for (int i = 0; i < busy; i++) {
        if (team[i].has_thread) pthread_join(team[i].thread, nullptr);
        else Member::work(&team[i]);
        if (i) to.put(team[i].gradient, SIZE);
        total += team[i].total;
      }
    }
    if (trained) multiply(to.values, trained, SIZE);
    return total / count;
  }

  // SAM's first pass. It leaves the shifted weights, and returns the loss.
  double ascend(Index first, int count) {
    if constexpr (Model::FIRST_SHIFTS_ITSELF)
      if (count <= capacity && !settings.adaptive && !trained) team[0].model.layer0.begin_measuring(count);
    const double loss = differentiate(y, first, count, 1, {shifted, Target::FIRST_PART, 0}, Pass::TRAINING);
    if constexpr (Model::FIRST_SHIFTS_ITSELF)
      if (auto& layer = team[0].model.layer0; layer.phase == layer.SHIFTED) {
        layer.shift = shift_by_gradient(settings, y, shifted, layer.SIZE, SIZE, layer.squared_norm);
        return loss;
      }
    shift_by_gradient(settings, y, shifted, 0, SIZE, 0);
    return loss;
  }

  double step(Index first, int count) {
    const double unshifted_loss = settings.rho ? ascend(first, count) : 0;
    const Target to = direct ? Target{y, Target::STEP, real(-client.lr * settings.weight_decay)}
                             : Target{gradient, Target::FIRST_PART, 0};
    const double loss = differentiate(settings.rho ? (real*)shifted : (real*)y, first, count, direct ? -client.lr : 1,
                                      to, settings.rho ? Pass::REPEATING : Pass::TRAINING);
    state.steps++;
    if (!direct)
      descend(settings, client.lr, {correction, anchor, mask, direction_sum, trained}, state, y, gradient, SIZE);
    return settings.rho ? unshifted_loss : loss;
  }

 public:
  Training(const Samples& samples, const Settings& settings, const Shared& shared, const real* frozen, Client& client)
      : settings(settings), shared(shared), client(client), frozen(frozen) {
    for (int i = 0; team && i < team_size; i++) new (team + i) Member(samples, shared, client, capacity, i > 0);
  }
  ~Training() {
    for (int i = 0; team && i < team_size; i++) team[i].~Member();
  }

  void run() {
    double total = 0;
    for (Index number = 0; number < client.steps && !*shared.stop; number++) {
      int count = client.width;
      while (client.batches[number * client.width + count - 1] < 0) count--;
      if (client.load && number % client.window == 0 && !client.load(number, count)) break;
      if (client.draw && !client.draw(number, count)) break;
      total += step(number * client.width, count);
    }
    client.loss = total / client.steps + sum_over(0, SIZE, [&](int i) { return 0 * load(&y[i]); });
    Model::template convert<false>(client.result, y);
    if (direction_sum) Model::template convert<false>(client.terms.direction_sum, direction_sum);
    if (client.kept.first) Model::template convert<false>(client.kept.first, first_moment);
    if (client.kept.second) Model::template convert<false>(client.kept.second, second_moment);
  }
};

// Both calls return false if there is not enough memory.
template <class Model, class Loss>
bool train(const Samples& samples, const Settings& settings, const Shared& shared, Client* clients, int64_t count) {
  out_of_memory = false;
  const Frozen<Model> frozen(shared.frozen);
  for (int64_t i = 0; i < count && !out_of_memory && !*shared.stop; i++) {
    Training<Model, Loss> training(samples, settings, shared, frozen, clients[i]);
    if (!out_of_memory) training.run();
  }
  return !out_of_memory;
}

// Writes scores [count][output] for the first `count` samples.
template <class Model>
bool score(const Samples& samples, int64_t count, real* weights, real* frozen_weights, real* statistics, real* scores) {
  using Out = typename Model::Out;
  const int capacity = least(least(samples_at_once<Model>(), 48), count);
  out_of_memory = false;
  Reader reader(samples);
  Model model{Capacity{capacity, false}};
  Buffer<> w(Model::SIZE), scratch(Model::SCRATCH);
  const Frozen<Model> frozen(frozen_weights);
  if (out_of_memory) return false;
  Model::template convert<true>(weights, w);
  for (int64_t first = 0; first < count; first += capacity) {
    const int size = least(capacity, count - first);
    for (int s = 0; s < size; s++) reader.read(first + s, nullptr, model.inputs() + s * Model::In::SIZE);
    model.forward(w, {size, Pass::SCORING, scratch, frozen, statistics, nullptr, 0});
    for (int s = 0; s < size; s++)
      std::memcpy(scores + (first + s) * Out::CHANNELS, model.scores() + s * Out::SIZE, Out::CHANNELS * sizeof(real));
  }
  return true;
}

// Where the first layer wants the value that torch has at a place of a channel × row × column sample.
template <class In> int32_t input_place(int place) {
  return In::at(place / In::WIDTH % In::HEIGHT, place % In::WIDTH) + place / (In::HEIGHT * In::WIDTH);
}

#define EXPORT extern "C" __attribute__((visibility("default")))
#define EXPORT_MODEL(Model, Loss)                                                                                  \
  EXPORT bool train_clients(const Samples* samples, const Settings* settings, const Shared* shared, Client* first, \
                            int64_t count) {                                                                       \
    return train<Model, Loss>(*samples, *settings, *shared, first, count);                                         \
  }                                                                                                                \
  EXPORT bool score_samples(const Samples* samples, int64_t count, real* weights, real* frozen, real* statistics,  \
                            real* scores) {                                                                        \
    return score<Model>(*samples, count, weights, frozen, statistics, scores);                                     \
  }                                                                                                                \
  EXPORT int64_t work_space(int64_t batch) {                                                                       \
    return capacity_for<Model>(batch) * Model::ACTIVATIONS + Model::SCRATCH + Model::FROZEN_SIZE;                  \
  }                                                                                                                \
  EXPORT void place_inputs(int32_t* places, int64_t count) {                                                       \
    for (int64_t i = 0; i < count; i++) places[i] = input_place<Model::In>(places[i]);                             \
  }
