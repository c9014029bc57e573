// A layer whose sizes come from the shapes of the tensors that are lent.
#pragma once

#include "arrays.hpp"

namespace moekit::python {

struct ExpertOptions : ExpertConfig {
  bool transposed = false;
  bool interleaved = false;
};

/// In the order of Python's ExpertWeights.
using Tensors = std::array<MaybeArray, 7>;

inline Projection lent_projection(const char* name, const MaybeArray& matrices, const MaybeArray& biases,
                                  bool transposed) {
  require(matrices.has_value(), "{} is missing", name);
  const std::span shape = shape_of(name, *matrices, 3);
  const Rows bias = rows("a bias", biases);
  const Projection projection{.data = matrices->data(),
                              .bias = bias.data,
                              .dtype = dtype_of(name, *matrices),
                              .experts = shape[0],
                              .out = shape[transposed ? 2 : 1],
                              .in = shape[transposed ? 1 : 2],
                              .transposed = transposed};
  if (biases)
    require_rows(fmt::format("{}_bias", name), bias, projection.dtype, projection.experts, projection.out);
  return projection;
}

/// Without a gate, nothing is dropped and a token may have any number of slots.
inline Layer lent_layer(const Tensors& tensors, const ExpertOptions& expert,
                        const std::optional<GateConfig>& gate, int64_t slots) {
  const auto& [up, down, up_bias, down_bias, shared_up, shared_down, shared_scale] = tensors;
  const auto single = [](Rows matrix) {
    return Projection{
        .data = matrix.data, .dtype = matrix.dtype, .experts = 1, .out = matrix.rows, .in = matrix.cols};
  };
  require(shared_up.has_value() == shared_down.has_value(),
          "give both shared_up and shared_down, or neither");
  LayerWeights weights{};
  weights.experts = {lent_projection("up", up, up_bias, expert.transposed),
                     lent_projection("down", down, down_bias, expert.transposed)};
  weights.experts.up.interleaved = expert.interleaved;
  if (shared_up)
    weights.shared = {single(rows("shared_up", shared_up)), single(rows("shared_down", shared_down))};
  weights.shared_scale = rows("shared_scale", shared_scale);

  const int64_t experts = weights.experts.up.experts;
  const auto top_k = static_cast<int>(std::max<int64_t>(1, std::min(slots, experts)));
  LayerConfig config = gate_only(gate.value_or(GateConfig{.top_k = top_k}), experts);
  require(!gate || slots == slots_of(config), "the routing has {} slots for a token, but the gate gives {}",
          slots, slots_of(config));
  config.hidden = weights.experts.up.in;
  config.intermediate = weights.experts.down.in;
  config.expert = static_cast<const ExpertConfig&>(expert);
  config.expert_bias = up_bias.has_value();
  config.shared_intermediate = weights.shared.down.in;
  config.shared_scale = shared_scale.has_value();
  check(config);
  return {config, weights};
}

}  // namespace moekit::python
