// The flags, which mean the same in every subcommand, and what they select.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/cost/options.hpp"
#include "moekit/checkpoint.hpp"
#include "moekit/context.hpp"

namespace moekit::app {

/// Of `bench` and `cost`.
inline constexpr const char* kDefaultModel = "qwen3-30b-a3b";

struct LabOptions {
  std::optional<std::string> folder;
  std::optional<int> points, steps, port;
};

struct Options {
  std::string model;
  std::optional<int> layer;
  std::optional<int64_t> hidden, intermediate;
  std::optional<int> experts, top_k;
  std::optional<float> temperature;
  std::optional<bool> renormalise;
  std::string router;
  std::optional<double> capacity_factor;
  bool backward = false;
  std::optional<float> balance_coef, z_coef, importance_coef, load_coef;
  std::optional<DType> dtype;
  std::vector<int64_t> tokens;
  std::optional<std::string> routing;
  uint64_t seed = 0;

  std::string backend = "auto";
  ExpertKernels kernels = ExpertKernels::kAuto;
  ExpertTile tile;
  std::optional<int> device;
  int threads = 0;
  bool json = false;

  std::vector<std::string> versus;
  double budget_seconds = 0.5;
  double sweep_seconds = 40;

  CostOptions cost;
  LabOptions lab;

  std::string input, output;
  std::string export_folder, against;
  std::optional<double> tolerance, tie_margin;

  /// Whether any flag describes a layer.
  bool has_layer() const {
    return !model.empty() || hidden || intermediate || experts || top_k || temperature || renormalise ||
           !router.empty() || capacity_factor;
  }
  bool has_loss_weights() const { return balance_coef || z_coef || importance_coef || load_coef; }
};

/// The inverses of name_of. They throw std::invalid_argument, naming `flag`.
ExpertKernels parse_kernels(std::string_view flag, std::string_view text);
ExpertTile parse_tile(std::string_view flag, const std::string& text);

/// `--model` with the overrides, or else a custom layer, whose missing sizes come from `fallback`.
Model select_model(const Options& options, const LayerConfig& fallback);

/// The --*-coef flags. Each loss that the layer has and no flag weighs gets `otherwise`.
LossWeights select_losses(const Options& options, const LayerConfig& config, float otherwise);

/// The weights of `--layer`, for a model from select_model. Refuses overrides of the sizes.
LayerStorage load_weights(const Options& options, const Model& model, DType dtype);

struct SelectedBackend {
  Context context;
  std::string why_no_gpu;  ///< if `auto` fell back to the CPU

  std::string kind() const { return context.is_cuda() ? "cuda" : "cpu"; }
  /// Such as "cpu (2 threads, AVX2), since no NVIDIA driver is installed".
  std::string describe() const;
};

/// For any `--backend` but the reference.
SelectedBackend select_backend(const Options& options);

// The subcommands. Each returns the exit status.
int run(const Options& options);
int cost(const Options& options);
int validate(const Options& options);
int benchmark(const Options& options, bool layer, bool dispatch);
int roofline(const Options& options);
int routing_lab(const Options& options);

}  // namespace moekit::app
