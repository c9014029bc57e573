// The backward pass of the noise, the gate and the losses.
#include "core/backend.hpp"
#include "core/checks.hpp"
#include "core/noise_sums.hpp"
#include "core/require.hpp"
#include "core/steps/step.hpp"
#include "moekit/training.hpp"

namespace moekit {
namespace {

struct Scratch {
  Losses* losses;
  NoiseLosses* noise_losses;
  std::span<int32_t> counts, real_tokens;
  NoiseSums noise_sums;
  Workspace for_losses;

  static Scratch slice(const LayerConfig& config, int64_t tokens, const Context& context, Arena& arena) {
    return {.losses = arena.take<Losses>(1).data(),
            .noise_losses = arena.take<NoiseLosses>(1).data(),
            .counts = arena.take<int32_t>(config.experts),
            .real_tokens = arena.take<int32_t>(1),
            .noise_sums = NoiseSums::slice(config.noisy ? tokens : 0, config.experts, arena),
            .for_losses = arena.take(losses_workspace_bytes(config.experts, context))};
  }
};

void require_shapes(const GateGradients& out, Matrix<const float> grad_weights,
                    Matrix<const float> grad_logits, const LayerOutputs& forwarded, Mask mask,
                    const LayerConfig& config) {
  const int64_t tokens = forwarded.logits.rows;
  const int64_t slots = config.noisy ? config.gate.top_k : forwarded.routing.ids.cols;
  require_choices("backward_gate", tokens, slots);
  require_shape("backward_gate: logits", forwarded.logits, tokens, config.experts);
  require_shape("backward_gate: ids", forwarded.routing.ids, tokens, slots);
  require_shape("backward_gate: weights", forwarded.routing.weights, tokens, slots);
  require_shape("backward_gate: grad_weights", grad_weights, tokens, slots);
  require_shape("backward_gate: out.logits", out.logits, tokens, config.experts);
  if (grad_logits.data != nullptr)
    require_shape("backward_gate: grad_logits", grad_logits, tokens, config.experts);
  require_size_or_empty("backward_gate: mask", mask, tokens);
  if (!config.noisy) return;
  require_shape("backward_gate: noise_logits", forwarded.noise_logits, tokens, config.experts);
  require_shape("backward_gate: out.noise_logits", out.noise_logits, tokens, config.experts);
}

}  // namespace

size_t backward_gate_workspace_bytes(const LayerConfig& config, int64_t tokens, const Context& context) {
  return Arena::measure([&](Arena& arena) { Scratch::slice(config, tokens, context, arena); });
}

void backward_gate(const GateGradients& out, Matrix<const float> grad_weights,
                   Matrix<const float> grad_logits, const LossWeights& losses, const LayerOutputs& forwarded,
                   Mask mask, const LayerConfig& config, Workspace workspace, Context& context) {
  check(losses, config);
  require_shapes(out, grad_weights, grad_logits, forwarded, mask, config);
  const int64_t tokens = forwarded.logits.rows;
  if (tokens == 0) return;
  require_workspace("backward_gate", workspace, backward_gate_workspace_bytes(config, tokens, context));
  Arena arena(workspace);
  const Scratch t = Scratch::slice(config, tokens, context, arena);
  Backend& backend = context.backend();

  const auto [ids, weights] = forwarded.routing;
  const steps::NoisyGate noisy{
      forwarded.logits.data, forwarded.noise_logits.data, ids.data, config.noise_seed, config.experts,
      config.gate.top_k};
  // The sums behind the losses cost less to make again than to keep.
  if (losses.balance != 0) {
    moekit::losses(t.losses, t.counts, forwarded.logits, ids, config.gate, mask, t.for_losses, context);
  }
  if (losses.importance != 0 || losses.load != 0) {
    t.noise_sums.compute(t.noise_losses, noisy, weights.data, mask, backend);
  }
  const Matrix<float> slopes = t.noise_sums.slopes;
  backend.run(steps::CountRealTokens{1, t.real_tokens.data(), tokens, mask});
  backend.run(steps::GateBackward{tokens, out.logits.data, forwarded.logits.data, ids.data, weights.data,
                                  grad_weights.data, t.counts.data(), slopes.row(0).data(),
                                  t.real_tokens.data(), config.experts, static_cast<int>(ids.cols),
                                  config.gate, losses, mask});
  if (grad_logits.data != nullptr) {
    backend.run(steps::Narrow{grad_logits.size(),
                              DType::kF32,
                              {.data = out.logits.data, .wide = true, .add = true},
                              grad_logits.data});
  }
  if (config.noisy) {
    backend.run(steps::NoiseBackward{tokens, out.logits.data, out.noise_logits.data, noisy,
                                     slopes.row(1).data(), losses.load, mask});
  }
}

}  // namespace moekit
