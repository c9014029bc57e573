#include "cuda/kernel_choice.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/ceil_div.hpp"
#include "core/require.hpp"
#include "experts/job.hpp"

namespace moekit {
namespace {

using enum ExpertKernels;
using kernels::Gpu;

// kAuto picks only these. A kernel joins once `./run gpu-report` has shown it passing on a real GPU.
constexpr std::initializer_list<ExpertKernels> kPassedOnRealGpu = {};

// Leaves room to count a tile's rows past the end in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 30;

template <class Range, class Value>
bool contains(const Range& range, const Value& value) {
  return std::ranges::find(range, value) != range.end();
}

// The thresholds are reasoned, not measured. `moekit bench layer --versus tiles` times the alternatives.
ExpertTile choose_tile(ExpertKernels kernels, int64_t rows, const Projection& weights, const Gpu& gpu) {
  const int64_t touched = std::min(rows, weights.experts);
  const int64_t mean_rows = rows / touched;
  const int64_t large_tiles = touched * ceil_div(mean_rows, 128) * ceil_div(weights.out, 256);

  // With few rows the weights' bytes are the limit, and small tiles spread those most evenly.
  if (mean_rows <= 48 || large_tiles < gpu.multiprocessors / 2) return {64, 128};
  if (kernels == kAmpere) {
    const ExpertTile wide{128, 256};
    const bool fills = large_tiles >= int64_t{2} * gpu.multiprocessors;
    return fills && contains(tiles_on(gpu, kAmpere), wide) ? wide : ExpertTile{128, 128};
  }
  // After a short product the epilogue is a large share, which consumers that take turns hide.
  if (weights.in <= 1024) return {64, 256, 2};
  // A cluster saves a third of the loads from L2, but pads each expert to 256 rows.
  return {128, 256, mean_rows >= 1024 ? 2 : 1};
}

// Why no fused kernel can take the call; empty if one can.
std::string obstacle(const FusedCall& call) {
  if (call.training) return "training keeps the pre-activations, which the fused kernels never write";
  if (call.config.activation > Activation::kClampedSilu)
    return "the fused kernels have only SiLU, ReLU and gpt-oss's clamped SiLU";
  for (const FusedPart& part : {call.routed, call.shared}) {
    if (part.rows == 0) continue;
    const auto& [up, down] = part.weights;
    if (part.in.dtype == DType::kF32) return "the fused kernels take bf16 and f16, not f32";
    if (up.transposed || down.transposed) return "the fused kernels do not take transposed weights";
    for (const int64_t width : {up.in, down.in}) {
      if (width % 8 != 0)
        return fmt::format("the fused kernels need widths that are multiples of 8, not {}", width);
    }
    for (const void* array :
         {part.in.data, static_cast<const void*>(part.out), up.data, down.data, call.shared_scale}) {
      if (reinterpret_cast<uintptr_t>(array) % 16 != 0)
        return "the fused kernels need arrays aligned to 16 bytes";
    }
    if (part.rows > kMostRows)
      return fmt::format("the fused kernels take up to {} rows, not {}", kMostRows, part.rows);
  }
  return "";
}

}  // namespace

std::vector<ExpertTile> tiles_on(const Gpu& gpu, ExpertKernels kernels) {
  if (kernels == kAmpere) return kernels::ampere_tiles(gpu);
  if (kernels == kHopper) return kernels::hopper_tiles(gpu);
  return {};
}

void require_runnable(const CudaOptions& options, const Gpu& gpu, std::string_view gpu_name) {
  require(options.kernels != kHopper || gpu.hopper,
          "the hopper kernels need compute capability 9.0, which {} does not have", gpu_name);
  if (options.tile == ExpertTile{}) return;
  const std::vector<ExpertTile> tiles = tiles_on(gpu, options.kernels);
  require(!tiles.empty(), "a tile needs the ampere or hopper kernels, not {}", name_of(options.kernels));
  std::vector<std::string> names(tiles.size());
  std::ranges::transform(tiles, names.begin(), [](const ExpertTile& tile) { return name_of(tile); });
  require(contains(tiles, options.tile), "the {} kernels have no tile {} on {}; they have {}",
          name_of(options.kernels), name_of(options.tile), gpu_name, fmt::join(names, ", "));
}

KernelChoice choose_kernels(const FusedCall& call, const CudaOptions& options, const Gpu& gpu) {
  const ExpertKernels asked = options.kernels;
  if (asked == kCublas || asked == kCublasGrouped || asked == kCublasLoop) return {asked};
  const bool forced = asked == kAmpere || asked == kHopper || (asked == kDecode && call.whole_layer);
  const bool few_tokens = call.whole_layer && call.routed.in.rows <= kDecodeTokens;
  const ExpertKernels kernels = forced ? asked : few_tokens ? kDecode : gpu.hopper ? kHopper : kAmpere;
  if (asked == kAuto && !contains(kPassedOnRealGpu, kernels)) return {kCublas};

  if (std::string reason = obstacle(call); !reason.empty()) {
    require(!forced, "{} cannot run, since {}", name_of(asked), reason);
    return {.kernels = kCublas, .fallback = std::move(reason)};
  }
  const FusedPart& part = call.routed.rows > 0 ? call.routed : call.shared;
  if (kernels == kDecode || part.rows == 0) return {kernels};
  if (options.tile != ExpertTile{}) return {kernels, options.tile, options.tile};
  return {kernels, choose_tile(kernels, part.rows, part.weights.up, gpu),
          choose_tile(kernels, part.rows, part.weights.down, gpu)};
}

}  // namespace moekit
