#include "apps/gradients.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace moekit::app {
namespace {

// `t` is on the host. Files keep the gate and up projections apart.
void add_weight_gradients(TensorSet& tensors, const LayerTensors& t, const LayerConfig& config) {
  const auto add = [&](const std::string& name, Rows values, const Shape& shape) {
    if (values.size() > 0) tensors.add("grad_" + name, values, shape);
  };
  const auto add_halves = [&](const std::string& prefix, const std::string& suffix, Rows values,
                              int64_t experts, const Shape& shape) {
    if (!config.expert.gated) return add(prefix + "up" + suffix, values, shape);
    const Rows halves{values.data, values.dtype, 2 * experts, values.size() / (2 * experts)};
    for (int half = 0; half < 2 && values.size() > 0; ++half) {
      const Buffer buffer = Buffer::on_host(values.bytes() / 2);
      const MutableRows own{buffer.data(), values.dtype, experts, halves.cols};
      for (int64_t e = 0; e < experts; ++e) convert(own.slice(e, 1), halves.slice(2 * e + half, 1));
      tensors.adopt(
          Tensor::of(fmt::format("grad_{}{}{}", prefix, half == 0 ? "gate" : "up", suffix), own, shape),
          buffer);
    }
  };
  const int64_t experts = config.experts;
  const int64_t hidden = config.hidden;
  add("router_weight", t.router, {experts, hidden});
  add("router_bias", t.router_bias, {experts});
  add("noise_weight", t.noise, {experts, hidden});
  add_halves("", "_weight", t.up, experts, {experts, config.intermediate, hidden});
  add_halves("", "_bias", t.up_bias, experts, {experts, config.intermediate});
  add("down_weight", t.down, {experts, hidden, config.intermediate});
  add("down_bias", t.down_bias, {experts, hidden});
  add_halves("shared_", "_weight", t.shared_up, 1, {config.shared_intermediate, hidden});
  add("shared_down_weight", t.shared_down, {hidden, config.shared_intermediate});
  add("shared_scale_weight", t.shared_scale, {1, hidden});
}

}  // namespace

void add_backward(TensorSet& tensors, const Shape& shape, Rows grad_y, const LossWeights& losses,
                  const LayerBuffers& buffers, Rows x, Mask mask, const Layer& layer, Context& context) {
  const LayerStorage weights = LayerStorage::zeros(layer.config, DType::kF32, context);
  const Buffer grad_x = context.allocate(x.bytes());
  backward({{grad_x.data(), x.dtype, x.rows, x.cols}, weights.tensors()}, grad_y, losses, buffers.outputs(),
           buffers.saved(), x, mask, layer, buffers.workspace(), context);
  tensors.add("grad_hidden_states", Rows{context.download(grad_x).data(), x.dtype, x.rows, x.cols}, shape);
  add_weight_gradients(tensors, weights.download(context).tensors(), layer.config);
}

size_t backward_bytes(const LayerConfig& config, DType dtype, int64_t tokens) {
  return LayerStorage::bytes(config, DType::kF32) + 2 * tokens * config.hidden * size_of(dtype);
}

LayerStorage stored(const reference::Gradients& gradients, const LayerConfig& config) {
  Context host = Context::cpu(1);
  LayerStorage storage = LayerStorage::zeros(config, DType::kF32, host);
  const LayerTensors& t = storage.tensors();
  const auto place = [](MutableRows out, const reference::Vector& values, size_t index = 0) {
    std::ranges::copy(values, static_cast<float*>(out.data) + index * values.size());
  };
  place(t.router, gradients.router);
  place(t.router_bias, gradients.router_bias);
  place(t.noise, gradients.noise);
  for (size_t e = 0; e < gradients.experts.size(); ++e) {
    place(t.up, gradients.experts[e].up, e);
    place(t.up_bias, gradients.experts[e].up_bias, e);
    place(t.down, gradients.experts[e].down, e);
    place(t.down_bias, gradients.experts[e].down_bias, e);
  }
  place(t.shared_up, gradients.shared.up);
  place(t.shared_down, gradients.shared.down);
  place(t.shared_scale, gradients.shared_scale);
  return storage;
}

void add_gradients(TensorSet& tensors, const Shape& shape, DType dtype, const reference::Gradients& gradients,
                   const LayerConfig& config) {
  tensors.add("grad_hidden_states", gradients.x, dtype, shape);
  add_weight_gradients(tensors, stored(gradients, config).tensors(), config);
}

size_t reference_gradient_bytes(const LayerConfig& config) {
  return 4 * LayerStorage::bytes(config, DType::kF32);
}

}  // namespace moekit::app
