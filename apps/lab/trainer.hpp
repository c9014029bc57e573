// The lab's parameters, and Adam on the layer's gradients.
#pragma once

#include "apps/lab/engine.hpp"

namespace moekit::app::lab {

/// All that training carries from step to step.
struct Learner {
  /// The centres' coordinates, then the experts' weights and biases.
  std::vector<float> parameters;
  std::vector<float> mean, square;  ///< Adam's moments
  int step = 0;
  /// Steps since the task last changed. The learning rate falls with it.
  int age = 0;

  static Learner untrained(const Settings& settings);

  Point centre(int expert) const { return {parameters[2 * expert], parameters[2 * expert + 1]}; }
  /// The layer whose logits are 2 c.x - |c|^2, so that the nearest centre wins.
  LayerStorage weights(const LayerConfig& config) const;
};

struct Measures {
  int step;
  float expert_loss;  ///< the mean squared error
  float router_loss;  ///< the balance loss, before its weight
  float total_loss;
  float load_cv, load_entropy, largest_load;
};

Measures measure(const Pass& pass, const Points& points, const Learner& learner, const Settings& settings);

/// Returns the measures from before each step. Without points there is nothing to learn, and no step.
std::vector<Measures> train(Learner& learner, int steps, const Points& points, const Settings& settings,
                            Engine& engine);

}  // namespace moekit::app::lab
