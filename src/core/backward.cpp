// The backward pass: the experts, then the gate, then the thin maps of x (router, noise and shared scale).
#include <algorithm>
#include <utility>

#include "core/ceil_div.hpp"
#include "core/checks.hpp"
#include "core/issue.hpp"
#include "core/saved.hpp"
#include "core/steps/step.hpp"
#include "core/tensor_shapes.hpp"
#include "moekit/training.hpp"

namespace moekit {
namespace {

struct Scratch {
  PartRows rows;  // dY, then x, then dX
  PartRows after, grad_before;
  std::span<float> row_weights, grad_row_weights;
  Matrix<float> grad_weights, ones, grad_shared_logit;

  // The thin maps work in float32, as the router does: in f16, a loss's gradient would underflow.
  MutableRows wide_x, wide_grad_x, thin_weight, grad_thin_weight;
  MutableRows narrow_grad_x;
  Matrix<float> grad_logits, grad_noise_logits;

  Workspace for_gate;

  static Scratch slice(const LayerConfig& config, DType dtype, const SavedTensors& saved,
                       const Context& context, Arena& arena) {
    const auto [data, tokens, slots] = saved.routed.dispatch.plan.row;
    const int64_t most = std::max(saved.routed.before.rows, tokens);
    const int64_t noisy = config.noisy ? tokens : 0;
    const auto wide = [&](int64_t count) { return arena.rows(DType::kF32, count, config.hidden); };
    return {.rows = {config, dtype, saved, arena, [&](int64_t) { return config.hidden; }},
            .after = {config, dtype, saved, arena, std::identity()},
            .grad_before = {config, dtype, saved, arena,
                            [&](int64_t width) { return config.expert.up_width(width); }},
            .row_weights = arena.take<float>(most),
            .grad_row_weights = arena.take<float>(most),
            .grad_weights = arena.matrix<float>(tokens, slots),
            .ones = arena.matrix<float>(tokens, slots),
            .grad_shared_logit = arena.matrix<float>(tokens, 1),
            .wide_x = wide(tokens),
            .wide_grad_x = wide(tokens),
            .thin_weight = wide(config.experts),
            .grad_thin_weight = wide(config.experts),
            .narrow_grad_x = arena.rows(dtype, tokens, config.hidden),
            .grad_logits = arena.matrix<float>(tokens, config.experts),
            .grad_noise_logits = arena.matrix<float>(noisy, config.experts),
            .for_gate = arena.take(backward_gate_workspace_bytes(config, tokens, context))};
  }
};

size_t backward_workspace_bytes(const LayerConfig& config, DType dtype, int64_t tokens, int64_t slots,
                                const Context& context) {
  Arena nowhere;
  const SavedTensors saved = SavedTensors::slice(config, dtype, tokens, slots, context, nowhere);
  return Arena::measure([&](Arena& arena) { Scratch::slice(config, dtype, saved, context, arena); });
}

// The map from a projection's outputs back to its inputs.
Projection reversed(const Projection& forward) {
  return {.data = forward.data,
          .dtype = forward.dtype,
          .experts = forward.experts,
          .out = forward.in,
          .in = forward.out,
          .transposed = !forward.transposed};
}

struct PartGradients {
  MutableRows up, down, up_bias = {}, down_bias = {};
};

class BackwardPass {
 public:
  BackwardPass(const LayerGradients& out, Rows grad_y, const SavedTensors& saved, Rows x, Mask mask,
               const Layer& layer, Arena arena, Context& context)
      : out_(out),
        grad_y_(grad_y),
        saved_(saved),
        x_(x),
        mask_(mask),
        config_(layer.config),
        weights_(layer.weights),
        t_(Scratch::slice(config_, x.dtype, saved, context, arena)),
        context_(context),
        backend_(context.backend()) {}

  Matrix<float> own_grad_weights() const { return t_.grad_weights; }

  void through_experts(Matrix<float> grad_weights, const float* routing_weights) {
    const LayerTensors& grad = out_.weights;
    if (config_.shared_intermediate == 0) {
      backend_.zero(t_.wide_grad_x);
    } else {
      through_part(saved_.shared, &PartRows::shared, weights_.shared, {grad.shared_up, grad.shared_down},
                   saved_.shared_weights.data(), t_.grad_shared_logit);
      widen(t_.wide_grad_x, t_.rows.shared, mask_);
    }
    if (config_.shared_scale) {
      backend_.run(
          steps::SharedScaleBackward{x_.rows, t_.grad_shared_logit.data, saved_.shared_logit.data, mask_});
      through_thin_map(grad.shared_scale, t_.grad_shared_logit, weights_.shared_scale);
    }
    through_part(saved_.routed, &PartRows::routed, weights_.experts,
                 {grad.up, grad.down, grad.up_bias, grad.down_bias}, routing_weights, grad_weights);
  }

  void through_router(const LayerOutputs& forwarded, const LossWeights& weighted) {
    backward_gate({t_.grad_logits, t_.grad_noise_logits}, t_.grad_weights, {}, weighted, forwarded, mask_,
                  config_, t_.for_gate, context_);
    if (config_.noisy) through_thin_map(out_.weights.noise, t_.grad_noise_logits, weights_.noise);
    through_thin_map(out_.weights.router, t_.grad_logits, weights_.router);
    if (out_.weights.router_bias.data != nullptr) {
      auto* sums = static_cast<float*>(t_.grad_thin_weight.data);
      backend_.run(steps::ColumnSums{config_.experts, sums, t_.grad_logits.data, x_.rows});
      narrow(out_.weights.router_bias, sums, out_.accumulate);
    }
  }

  void finish_input() {
    if (out_.x.data == nullptr) return;
    narrow(t_.narrow_grad_x, t_.wide_grad_x.data, false);
    combine(out_.x, t_.rows.routed, saved_.routed.dispatch.plan, t_.ones, {t_.narrow_grad_x, {}}, mask_,
            context_);
  }

 private:
  // Leaves each row's gradient of x in t_.rows.
  void through_part(const SavedPart& part, MutableRows PartRows::*which, const ExpertWeights& weights,
                    const PartGradients& grad, const float* choice_weights,
                    Matrix<float> grad_choice_weights) {
    const Plan& plan = part.dispatch.plan;
    const MutableRows rows = t_.rows.*which;
    const MutableRows after = t_.after.*which;
    const MutableRows grad_before = t_.grad_before.*which;
    const RowGroups groups = part.dispatch.groups(context_);

    if (groups.rows_each > 0) backend_.zero({t_.row_weights.data(), DType::kF32, plan.max_rows, 1});
    backend_.run(steps::ChoicesToRows{plan.row.size(), t_.row_weights.data(), choice_weights, plan.row.data});
    part.dispatch.gather(rows, grad_y_, context_);
    backend_.multiply(after, rows, reversed(weights.down), groups, false);
    backend_.run(steps::ActivateBackward{
        groups.rows(), x_.dtype, grad_before.data, t_.grad_row_weights.data(), after.data, part.before.data,
        t_.row_weights.data(), rows.data, weights.down.bias, plan.offsets.data(), plan.experts(),
        static_cast<int>(rows.cols), static_cast<int>(after.cols), config_.expert, weights.up.interleaved});
    backend_.run(steps::RowsToChoices{plan.row.size(), grad_choice_weights.data, t_.ones.data,
                                      t_.grad_row_weights.data(), plan.row.data});

    weight_gradient(grad.down, rows, after, weights.down, groups);
    bias_gradient(grad.down_bias, rows, t_.row_weights.data(), plan);
    if (grad.up.data != nullptr) part.dispatch.gather(rows, x_, context_);
    weight_gradient(grad.up, grad_before, rows, weights.up, groups);
    bias_gradient(grad.up_bias, grad_before, nullptr, plan);
    if (out_.x.data != nullptr) backend_.multiply(rows, grad_before, reversed(weights.up), groups, false);
  }

  void weight_gradient(MutableRows out, Rows grad_outputs, Rows inputs, const Projection& weights,
                       const RowGroups& groups) {
    if (out.data == nullptr) return;
    if (weights.transposed) std::swap(grad_outputs, inputs);
    const int64_t height = grad_outputs.cols;
    const MutableRows blocks{out.data, out.dtype, weights.experts * height, inputs.cols};
    backend_.multiply_transposed(blocks, grad_outputs, inputs, groups, out_.accumulate);
    if (out_.accumulate) return;
    groups.for_each_gap(weights.experts, [&](int64_t first, int64_t count) {
      backend_.zero(blocks.slice(first * height, count * height));
    });
  }

  void bias_gradient(MutableRows out, Rows rows, const float* row_weights, const Plan& plan) {
    if (out.data == nullptr) return;
    backend_.run(steps::BiasGradient{plan.experts() * ceil_div(rows.cols, steps::BiasGradient::kColumns),
                                     x_.dtype, steps::Target::of(out, out_.accumulate), rows.data,
                                     row_weights, plan.offsets.data(), static_cast<int>(rows.cols)});
  }

  // For outputs = x * transpose(weight).
  void through_thin_map(MutableRows grad_weight, Matrix<float> grad_outputs, Rows weight) {
    const Rows upstream{grad_outputs.data, DType::kF32, grad_outputs.rows, grad_outputs.cols};
    const RowGroups all = RowGroups::even(1, x_.rows, {});
    if (grad_weight.data != nullptr) {
      if (!std::exchange(has_wide_x_, true)) widen(t_.wide_x, x_, mask_);
      backend_.multiply_transposed(t_.grad_thin_weight.slice(0, weight.rows), upstream, t_.wide_x, all,
                                   false);
      narrow(grad_weight, t_.grad_thin_weight.data, out_.accumulate);
    }
    if (out_.x.data == nullptr) return;
    widen(t_.thin_weight, weight, {});
    const Projection map{.data = t_.thin_weight.data, .experts = 1, .out = weight.rows, .in = weight.cols};
    backend_.multiply(t_.wide_grad_x, upstream, reversed(map), all, true);
  }

  void widen(MutableRows out, Rows in, Mask mask) {
    backend_.run(steps::Widen{in.rows, in.dtype, static_cast<float*>(out.data), in.data, in.cols, mask});
  }
  void narrow(MutableRows out, const void* in, bool add) {
    backend_.run(
        steps::Narrow{out.size(), x_.dtype, steps::Target::of(out, add), static_cast<const float*>(in)});
  }

  const LayerGradients& out_;
  Rows grad_y_;
  SavedTensors saved_;
  Rows x_;
  Mask mask_;
  const LayerConfig& config_;
  const LayerWeights& weights_;
  Scratch t_;
  Context& context_;
  Backend& backend_;
  bool has_wide_x_ = false;
};

// Checks the arguments, and gives `body` the pass if there are tokens. `with_router` says whether the
// router's gradients are this call's to write.
template <class Body>
void run_checked(std::string_view what, LayerGradients out, bool with_router, Rows grad_y, Saved saved,
                 Rows x, Routing routing, Mask mask, const Layer& layer, Workspace workspace,
                 Context& context, Body body) {
  const LayerConfig& config = layer.config;
  const size_t bytes = backward_workspace_bytes(config, x.dtype, x.rows, routing.ids.cols, context);
  require_expert_call(what, grad_y, x, routing, mask, layer);
  if (out.x.data != nullptr)
    require_rows(fmt::format("{}: the gradient of x", what), out.x, x.dtype, x.rows, x.cols);
  out.weights.correction_bias = {};
  if (!with_router) out.weights.router = out.weights.router_bias = out.weights.noise = {};

  Arena nowhere;
  const LayerTensors shapes = slice_tensors(config, x.dtype, nowhere);
  for (const auto& [name, member] : kLayerTensors) {
    MutableRows& gradient = out.weights.*member;
    if (gradient.size() == 0 || gradient.data == nullptr) {
      gradient = {};
      continue;
    }
    require(gradient.size() == (shapes.*member).size(), "{}: the gradient of {} has {} values, expected {}",
            what, name, gradient.size(), (shapes.*member).size());
    require(gradient.dtype == DType::kF32 || gradient.dtype == x.dtype,
            "{}: the gradient of {} is {}, expected f32 or {}", what, name, name_of(gradient.dtype),
            name_of(x.dtype));
  }
  if (x.rows == 0) {
    for (const auto& [name, member] : kLayerTensors) {
      if (!out.accumulate) context.backend().zero(out.weights.*member);
    }
    return;
  }
  require_workspace(what, workspace, bytes);
  BackwardPass pass(out, grad_y,
                    SavedTensors::within(what, saved, config, x.dtype, x.rows, routing.ids.cols, context), x,
                    mask, layer, Arena(workspace), context);
  body(pass);
}

}  // namespace

size_t training_workspace_bytes(const LayerConfig& config, DType dtype, int64_t tokens,
                                const Context& context) {
  const int slots = slots_of(config);
  return std::max({forward_saving_workspace_bytes(config, dtype, tokens, slots, context),
                   backward_workspace_bytes(config, dtype, tokens, slots, context),
                   route_workspace_bytes(config, tokens, context)});
}

void backward(const LayerGradients& out, Rows grad_y, const LossWeights& losses,
              const LayerOutputs& forwarded, Saved saved, Rows x, Mask mask, const Layer& layer,
              Workspace workspace, Context& context) {
  const LayerConfig& config = layer.config;
  check(losses, config);
  require_router("backward", layer, x.dtype);
  require_shape("backward: logits", forwarded.logits, x.rows, config.experts);
  require_shape("backward: ids", forwarded.routing.ids, x.rows, slots_of(config));
  if (config.noisy) require_shape("backward: noise_logits", forwarded.noise_logits, x.rows, config.experts);
  run_checked("backward", out, true, grad_y, saved, x, forwarded.routing, mask, layer, workspace, context,
              [&](BackwardPass& pass) {
                issue(Stage::kExpertsBackward, context,
                      [&] { pass.through_experts(pass.own_grad_weights(), forwarded.routing.weights.data); });
                issue(Stage::kRouterBackward, context, [&] { pass.through_router(forwarded, losses); });
                issue(Stage::kInputBackward, context, [&] { pass.finish_input(); });
              });
}

void backward_experts(const LayerGradients& out, Matrix<float> grad_routing_weights, Rows grad_y, Saved saved,
                      Rows x, Routing routing, Mask mask, const Layer& layer, Workspace workspace,
                      Context& context) {
  require_shape("backward_experts: grad_routing_weights", grad_routing_weights, x.rows, routing.ids.cols);
  run_checked("backward_experts", out, false, grad_y, saved, x, routing, mask, layer, workspace, context,
              [&](BackwardPass& pass) {
                issue(Stage::kExpertsBackward, context,
                      [&] { pass.through_experts(grad_routing_weights, routing.weights.data); });
                issue(Stage::kInputBackward, context, [&] { pass.finish_input(); });
              });
}

}  // namespace moekit
