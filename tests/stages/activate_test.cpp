#include "support/backend_test.hpp"

namespace moekit::test {
namespace {

class Activate : public BackendTest {
 protected:
  Floats run(const Floats& in, const ExpertConfig& config, bool interleaved = false) {
    const Array before = upload(in, std::ssize(in));
    const Array after = poisoned(1, std::ssize(in) / config.up_width(1));
    activate(after.rows, before.rows, config, interleaved, context());
    return floats(after);
  }
};
MOEKIT_TEST_ON(Activate, "cpu", "cuda");

TEST_P(Activate, ReadsHalvesOrAlternateColumns) {
  const Floats expected = {1.4621172, -0.8068243, 0, 7.0463766};
  EXPECT_THAT(run({1, -1, 0, 2, 2, 3, 5, 4}, {}), near(expected, 1e-5));
  EXPECT_THAT(run({1, 2, -1, 3, 0, 5, 2, 4}, {}, true), near(expected, 1e-5));
}

TEST_P(Activate, ClampsTheGateAboveAndTheMultiplierOnBothSides) {
  EXPECT_THAT(run({10, 10, -8, 1, 9, -9, 0, 1}, {.activation = Activation::kClampedSilu}),
              near({55.999625, -41.999719, -0.0000098, 1.6915915}, 2e-5));
}

TEST_P(Activate, DoesNotOverflowOnLargeGates) {
  EXPECT_THAT(run({-200, 200, 1, 1}, {}), near({0, 200}, 1e-4));
}

TEST_P(Activate, ZeroesNegativesUnderRelu) {
  EXPECT_EQ(run({-1, 2, 0}, {.activation = Activation::kRelu, .gated = false}), (Floats{0, 2, 0}));
}

TEST_P(Activate, LimitsSquaresAndApproximatesGelu) {
  EXPECT_THAT(run({10, 1, -9, 2}, {.activation = Activation::kLimitedSilu}),
              near({-48.955359, 1.4621172}, 2e-5));
  EXPECT_EQ(run({-1, 3, 0}, {.activation = Activation::kSquaredRelu, .gated = false}), (Floats{0, 9, 0}));
  EXPECT_THAT(run({-1, 2, -200, 200}, {.activation = Activation::kGeluTanh, .gated = false}),
              near({-0.1588080, 1.9545977, 0, 200}, 1e-5));
}

TEST_P(Activate, PassesNanOn) {
  for (const Activation activation :
       {Activation::kSilu, Activation::kRelu, Activation::kClampedSilu, Activation::kLimitedSilu,
        Activation::kGeluTanh, Activation::kSquaredRelu}) {
    EXPECT_THAT(run({kNan, 1, 1, kNan}, {.activation = activation}), testing::Each(testing::IsNan()));
  }
}

}  // namespace
}  // namespace moekit::test
