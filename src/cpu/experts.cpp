// The experts on the CPU, a batch of rows at a time, so that the activations stay small.
#include "core/activation.hpp"
#include "core/arena.hpp"
#include "core/element.hpp"
#include "cpu/parallel.hpp"
#include "cpu/stages.hpp"

namespace moekit::cpu {
namespace {

constexpr int64_t kBatchRows = 1024;

struct Activations {
  Matrix<float> before;
  MutableRows after;
  Matrix<float> result;
};

Activations slice_activations(const ExpertShape& shape, Arena& arena) {
  const int64_t rows = std::min(shape.rows, kBatchRows);
  return {arena.matrix<float>(rows, shape.config.up_width(shape.intermediate)),
          arena.rows(shape.dtype, rows, shape.intermediate), arena.matrix<float>(rows, shape.hidden)};
}

// Rows [first, first + rows), with segments that count from `first`.
struct Batch {
  int64_t first = 0;
  int64_t rows = 0;
  std::vector<Segment> segments;

  int expert_of(int64_t row) const {
    return std::prev(std::ranges::upper_bound(segments, row, {}, &Segment::first))->expert;
  }
};

// Splits an expert only if it is larger than a batch, since each part reads the weights again.
std::vector<Batch> batches_of(const std::vector<Segment>& segments) {
  std::vector<Batch> batches;
  for (const auto& [expert, first, rows] : segments) {
    for (int64_t done = 0; done < rows; done += kBatchRows) {
      const int64_t part = std::min(kBatchRows, rows - done);
      if (batches.empty() || batches.back().rows + part > kBatchRows)
        batches.push_back({first + done, 0, {}});
      batches.back().segments.push_back({expert, batches.back().rows, part});
      batches.back().rows += part;
    }
  }
  return batches;
}

template <class T>
void add_bias(std::span<float> row, const Projection& projection, int expert) {
  if (projection.bias == nullptr) return;
  const T* bias = static_cast<const T*>(projection.bias) + expert * projection.out;
  for (size_t i = 0; i < row.size(); ++i) row[i] += static_cast<float>(bias[i]);
}

// Without a call, so that the loop over it vectorises: exp(y) = 2^n * exp(rest), with |rest| <= ln(2) / 2.
inline float inline_sigmoid(float value) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const float y = value > 87 ? -87 : value < -89 ? 89 : -value;  // From 89, 2^n is infinite.
  const float rounded = y * 1.44269504F + kRounder;
  const float n = rounded - kRounder;
  const float rest =
      y - n * 0.693145752F - n * 1.42860677e-6F;  // ln(2) in two parts, the first product exact.
  const float high = 1.0F / 24 + rest * (1.0F / 120 + rest * (1.0F / 720));
  const float series = 1 + rest * (1 + rest * (0.5F + rest * (1.0F / 6 + rest * high)));
  return 1 / (1 + series * std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23));
}

// The options become constants, so that the loop has no branches.
template <Activation kActivation, bool kGated>
void activate_floats(float* gate, const float* up, size_t count, const ExpertConfig& options) {
  const ExpertConfig config{kActivation, kGated, options.limit, options.alpha};
  for (size_t i = 0; i < count; ++i) {
    gate[i] = activated(gate[i], up[i], config, [](float value) { return inline_sigmoid(value); });
  }
}

template <bool kGated>
auto activation_loop(Activation activation) {
  if (activation == Activation::kSilu) return activate_floats<Activation::kSilu, kGated>;
  if (activation == Activation::kRelu) return activate_floats<Activation::kRelu, kGated>;
  if (activation == Activation::kLimitedSilu) return activate_floats<Activation::kLimitedSilu, kGated>;
  if (activation == Activation::kGeluTanh) return activate_floats<Activation::kGeluTanh, kGated>;
  if (activation == Activation::kSquaredRelu) return activate_floats<Activation::kSquaredRelu, kGated>;
  return activate_floats<Activation::kClampedSilu, kGated>;
}

template <class T, class In>
void activate_row(std::span<T> out, const In* in, const ExpertConfig& config, bool interleaved) {
  constexpr size_t kPiece = 256;
  const auto loop =
      config.gated ? activation_loop<true>(config.activation) : activation_loop<false>(config.activation);
  const In* second_half = config.gated ? in + out.size() : in;
  for (size_t first = 0; first < out.size(); first += kPiece) {
    const size_t count = std::min(kPiece, out.size() - first);
    float gate[kPiece];
    float up[kPiece];
    for (size_t i = 0; i < count; ++i) {
      gate[i] = static_cast<float>(interleaved ? in[2 * (first + i)] : in[first + i]);
      up[i] = static_cast<float>(interleaved ? in[2 * (first + i) + 1] : second_half[first + i]);
    }
    loop(gate, up, count, config);
    for (size_t i = 0; i < count; ++i) out[first + i] = T(gate[i]);
  }
}

}  // namespace

size_t experts_workspace_bytes(const ExpertShape& shape) {
  return Arena::measure([&](Arena& arena) { slice_activations(shape, arena); });
}

void experts(MutableRows out, Rows in, std::span<const int32_t> offsets, const ExpertWeights& weights,
             const ExpertConfig& config, Workspace workspace, Products& products, int threads) {
  Arena arena(workspace);
  const Activations t = slice_activations(ExpertShape::of(in, weights, config), arena);
  with_element(in.dtype, [&]<class T>(T) {
    for (const Batch& batch : batches_of(segments_of(offsets, in.rows))) {
      products.multiply(t.before, in.slice(batch.first, batch.rows), weights.up, batch.segments);
      parallel_for(threads, batch.rows, grain_for(4 * t.after.cols), [&](int64_t row) {
        add_bias<T>(t.before.row(row), weights.up, batch.expert_of(row));
        activate_row(typed<T>(t.after).row(row), t.before.row(row).data(), config, weights.up.interleaved);
      });
      products.multiply(t.result, t.after, weights.down, batch.segments);
      parallel_for(threads, batch.rows, grain_for(out.cols), [&](int64_t row) {
        const std::span<float> result = t.result.row(row);
        add_bias<T>(result, weights.down, batch.expert_of(row));
        T* target = typed<T>(out).row(batch.first + row).data();
        for (size_t i = 0; i < result.size(); ++i) target[i] = T(result[i]);
      });
    }
  });
}

void activate(MutableRows out, Rows in, const ExpertConfig& config, bool interleaved, int threads) {
  with_element(in.dtype, [&]<class T>(T) {
    parallel_for(threads, out.rows, grain_for(out.cols), [&](int64_t row) {
      activate_row(typed<T>(out).row(row), typed<T>(in).row(row).data(), config, interleaved);
    });
  });
}

}  // namespace moekit::cpu
