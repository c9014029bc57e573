// The forward pass of training, which keeps the pre-activations and the plan.
#include "core/checks.hpp"
#include "core/issue.hpp"
#include "core/saved.hpp"
#include "core/steps/step.hpp"
#include "moekit/training.hpp"

namespace moekit {
namespace {

struct Scratch {
  Limiter limiter;
  PartRows rows, activations;
  MutableRows shared_out;

  static Scratch slice(const LayerConfig& config, DType dtype, const SavedTensors& saved,
                       const Context& context, Arena& arena) {
    const auto [data, tokens, slots] = saved.routed.dispatch.plan.row;
    return {Limiter::slice(config, tokens, slots, context, arena),
            {config, dtype, saved, arena, [&](int64_t) { return config.hidden; }},
            {config, dtype, saved, arena, std::identity()},
            arena.rows(dtype, saved.shared.before.rows, config.hidden)};
  }
};

}  // namespace

SavedTensors SavedTensors::slice(const LayerConfig& config, DType dtype, int64_t tokens, int64_t slots,
                                 const Context& context, Arena& arena) {
  check(config);
  require_choices("training", tokens, slots);
  const Dispatch routed = Dispatch::slice(config, tokens, slots, context, arena);
  const int64_t shared = config.shared_intermediate > 0 ? tokens : 0;
  return {.routed = {routed,
                     arena.rows(dtype, routed.plan.max_rows, config.expert.up_width(config.intermediate))},
          .shared = {{{arena.take<int32_t>(shared > 0 ? 2 : 0), arena.matrix<int32_t>(shared, 1)}, shared},
                     arena.rows(dtype, shared, config.expert.up_width(config.shared_intermediate))},
          .shared_weights = arena.take<float>(shared),
          .shared_logit = arena.matrix<float>(config.shared_scale ? tokens : 0, 1)};
}

SavedTensors SavedTensors::within(std::string_view what, Saved saved, const LayerConfig& config, DType dtype,
                                  int64_t tokens, int64_t slots, const Context& context) {
  const size_t bytes =
      Arena::measure([&](Arena& arena) { slice(config, dtype, tokens, slots, context, arena); });
  require(saved.size() >= bytes, "{}: `saved` has {} bytes, but needs {}", what, saved.size(), bytes);
  // No more than a framework's allocator gives, so that it can copy the block between the passes.
  Arena arena(saved, 64);
  return slice(config, dtype, tokens, slots, context, arena);
}

size_t saved_bytes(const LayerConfig& config, DType dtype, int64_t tokens, const Context& context) {
  return Arena::measure(
      [&](Arena& arena) { SavedTensors::slice(config, dtype, tokens, slots_of(config), context, arena); });
}

size_t forward_saving_workspace_bytes(const LayerConfig& config, DType dtype, int64_t tokens, int64_t slots,
                                      const Context& context) {
  Arena nowhere;
  const SavedTensors saved = SavedTensors::slice(config, dtype, tokens, slots, context, nowhere);
  return Arena::measure([&](Arena& arena) { Scratch::slice(config, dtype, saved, context, arena); });
}

KernelChoice training_kernels(const Context& context) {
  const FusedStages* fused = context.backend().fused();
  return fused != nullptr ? fused->choose({.whole_layer = true, .training = true}) : KernelChoice();
}

void apply_experts_saving(MutableRows y, Saved saved, Rows x, Routing routing, Mask mask, const Layer& layer,
                          Workspace workspace, Context& context, const Kept& kept) {
  constexpr std::string_view kWhat = "apply_experts_saving";
  const LayerConfig& config = layer.config;
  const LayerWeights& weights = layer.weights;
  const int64_t tokens = x.rows;
  const int64_t slots = routing.ids.cols;
  const size_t bytes = forward_saving_workspace_bytes(config, x.dtype, tokens, slots, context);
  training_kernels(context);  // It refuses a context that forces a fused kernel.
  require_expert_call(kWhat, y, x, routing, mask, layer);
  if (tokens == 0) return clear_drops(kept, context);
  require_workspace(kWhat, workspace, bytes);
  const SavedTensors s = SavedTensors::within(kWhat, saved, config, x.dtype, tokens, slots, context);
  Arena arena(workspace);
  const Scratch t = Scratch::slice(config, x.dtype, s, context, arena);

  // Even without a capacity, so that no row of padding reaches a weight's gradient.
  const Matrix<const int32_t> ids = t.limiter.apply(kept, routing.ids, config, mask, context);
  issue(Stage::kPlan, context, [&] { s.routed.dispatch.make_plan(ids, t.limiter.scratch, context); });
  if (config.shared_intermediate > 0) {
    issue(Stage::kShared, context, [&] {
      const Plan& plan = s.shared.dispatch.plan;
      if (config.shared_scale) router_logits(s.shared_logit, x, weights.shared_scale, {}, context);
      context.backend().run(steps::RouteToShared{tokens, plan.offsets.data(), plan.row.data,
                                                 s.shared_weights.data(),
                                                 config.shared_scale ? s.shared_logit.data : nullptr, mask});
      s.shared.dispatch.gather(t.rows.shared, x, context);
      multiply_and_activate(t.shared_out, s.shared.before, t.activations.shared, t.rows.shared,
                            s.shared.dispatch.groups(context), weights.shared, config.expert, context);
    });
  }
  issue(Stage::kPermute, context, [&] { s.routed.dispatch.gather(t.rows.routed, x, context); });
  issue(Stage::kExperts, context, [&] {
    multiply_and_activate(t.rows.routed, s.routed.before, t.activations.routed, t.rows.routed,
                          s.routed.dispatch.groups(context), weights.experts, config.expert, context);
  });
  const SharedTerm term{t.shared_out, {s.shared_logit.data, static_cast<size_t>(s.shared_logit.rows)}};
  issue(Stage::kCombine, context,
        [&] { combine(y, t.rows.routed, s.routed.dispatch.plan, routing.weights, term, mask, context); });
}

void forward_saving(const LayerOutputs& out, Saved saved, Rows x, Mask mask, const Layer& layer,
                    Workspace workspace, Context& context) {
  route(out, x, mask, layer, workspace, context);
  apply_experts_saving(out.y, saved, x, out.routing, mask, layer, workspace, context, out.kept);
}

}  // namespace moekit
