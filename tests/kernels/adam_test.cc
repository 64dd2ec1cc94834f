#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "farstep/dtype.h"
#include "kernels/cpu/kernels.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kUlp = 0x1p-23;  // Relative to the bottom of an fp32 binade.
// Long enough for an unrolled block, a single vector and a tail on every instruction set.
constexpr int64_t kSize = 64 + 16 + 3;

constexpr AdamStep kPlain = {.lr = 0.1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};

// lr, beta1, beta2, eps, weight_decay, decoupled, grad_scale, step.
constexpr AdamStep kSteps[] = {
    {1e-3, 0.9, 0.999, 1e-8, 0.01, true, 1, 1},
    {1e-5, 0.9, 0.95, 1e-8, 0.1, true, 1.0 / 65536 / 3, 1000},
    {0.1, 0.8, 0.99, 1e-3, 0.1, false, 0.37, 7},
    {0.1, 0.3, 0.9, 1e-6, 0, false, -1, 2},
    {1e-2, 0, 0, 1e-8, 0, true, 8, 3},
    {1e-3, 0.999, 0.999999, 0, 0, true, 1, (int64_t{1} << 32) + 1},
};

struct Values {
  std::vector<double> gradient, master, exp_avg, exp_avg_sq;
};

Values Fresh(double gradient, double master = 1) {
  return {std::vector(kSize, gradient), std::vector(kSize, master), std::vector(kSize, 0.0),
          std::vector(kSize, 0.0)};
}

struct Tensor {
  Tensor(const Values& values, Dtype gradient_dtype, Dtype weight_dtype, int64_t offset = 0)
      : gradient(gradient_dtype, values.gradient, offset),
        master(Dtype::kFp32, values.master, offset * 3 % 16),
        exp_avg(Dtype::kFp32, values.exp_avg, offset * 5 % 16),
        exp_avg_sq(Dtype::kFp32, values.exp_avg_sq, offset * 7 % 16),
        weight(weight_dtype, gradient.size(), offset * 11 % 32) {}

  AdamSpans Spans(int64_t first, int64_t size) {
    return {.size = size,
            .gradient = gradient.data(first),
            .gradient_dtype = gradient.dtype(),
            .master = master.floats(first),
            .exp_avg = exp_avg.floats(first),
            .exp_avg_sq = exp_avg_sq.floats(first),
            .weight = weight.data(first),
            .weight_dtype = weight.dtype()};
  }
  AdamSpans Spans() { return Spans(0, gradient.size()); }

  Array gradient, master, exp_avg, exp_avg_sq, weight;
};

void ExpectSameBits(const Tensor& actual, const Tensor& expected) {
  EXPECT_EQ(actual.master.AllBits(), expected.master.AllBits());
  EXPECT_EQ(actual.exp_avg.AllBits(), expected.exp_avg.AllBits());
  EXPECT_EQ(actual.exp_avg_sq.AllBits(), expected.exp_avg_sq.AllBits());
  EXPECT_EQ(actual.weight.AllBits(), expected.weight.AllBits());
}

void ExpectAllNear(const Array& array, double expected, double tolerance) {
  for (int64_t i = 0; i < array.size(); ++i) ASSERT_NEAR(array[i], expected, tolerance) << i;
}

// Checks element `i` against the textbook step in double. Each bound is in ULPs of the terms that
// the result sums, since a sum may cancel. The master is checked given the kernel's own moments.
void CheckElement(const AdamStep& s, const Tensor& before, const Tensor& after, int64_t i) {
  const double w = before.master[i];
  const double scaled = before.gradient[i] * s.grad_scale;
  const double coupled = s.decoupled ? 0 : s.weight_decay * w;
  const double g = scaled + coupled;
  const double g_terms = std::abs(scaled) + std::abs(coupled);

  const double m = s.beta1 * before.exp_avg[i] + (1 - s.beta1) * g;
  const double m_terms = s.beta1 * std::abs(before.exp_avg[i]) + (1 - s.beta1) * g_terms;
  ASSERT_NEAR(after.exp_avg[i], m, 4 * kUlp * m_terms);

  const double v = s.beta2 * before.exp_avg_sq[i] + (1 - s.beta2) * g * g;
  const double v_terms = s.beta2 * before.exp_avg_sq[i] + (1 - s.beta2) * g_terms * g_terms;
  ASSERT_NEAR(after.exp_avg_sq[i], v, 5 * kUlp * v_terms);

  const double m_hat = after.exp_avg[i] / (1 - std::pow(s.beta1, s.step));
  const double v_hat = after.exp_avg_sq[i] / (1 - std::pow(s.beta2, s.step));
  const double move = s.lr * m_hat / (std::sqrt(v_hat) + s.eps);
  const double decayed = s.decoupled ? w - s.lr * s.weight_decay * w : w;
  ASSERT_NEAR(after.master[i], decayed - move, kUlp * (1.5 * std::abs(w) + 4 * std::abs(move)));

  ASSERT_EQ(after.weight.Bits(i), Encode(after.master[i], after.weight.dtype()));
  ASSERT_EQ(after.gradient.Bits(i), before.gradient.Bits(i));
}

class AdamTest : public KernelTest {
 protected:
  static std::vector<Dtype> GradientDtypes() {
    if (dtype() == Dtype::kFp32) return {dtype()};
    return {dtype(), Dtype::kFp32};
  }

  Values Random(int64_t size) {
    Values values = {RandomValues(size, -20, 8), RandomValues(size, -20, 4),
                     RandomValues(size, -20, 4), RandomValues(size, -40, 8)};
    for (double& v : values.exp_avg_sq) v = std::abs(v);
    return values;
  }

  void CheckAgainstFloat64(const AdamStep& step, int64_t size) {
    for (const Dtype gradient_dtype : GradientDtypes()) {
      const Values values = Random(size);
      const Tensor before(values, gradient_dtype, dtype());
      Tensor after(values, gradient_dtype, dtype(), RandomOffset());
      AdamUpdate(step, after.Spans());
      for (int64_t i = 0; i < size; ++i) {
        ASSERT_NO_FATAL_FAILURE(CheckElement(step, before, after, i))
            << "element " << i << " of " << size << ", " << NameOf(gradient_dtype)
            << " gradient, step " << step.step;
      }
    }
  }
};

TEST_P(AdamTest, TheWeightsAloneAndThenTheStateAloneGiveTheBitsOfOnePass) {
  const auto check = [&](const AdamStep& step, int64_t size, int64_t offset) {
    for (const Dtype gradient_dtype : GradientDtypes()) {
      Values values = Random(size);
      for (const double special : {kInfinity, std::nan(""), 1e-40, 65520.0}) {
        if (size > 0) values.master[random_() % size] = special;
      }
      Tensor expected(values, gradient_dtype, dtype());
      Tensor actual(values, gradient_dtype, dtype(), offset);
      AdamUpdate(step, expected.Spans());
      AdamSpans spans = actual.Spans();
      AdamWeights(step, spans);
      spans.weight = nullptr;
      AdamUpdate(step, spans);
      ExpectSameBits(actual, expected);
    }
  };
  for (const AdamStep& step : kSteps) check(step, 1003, RandomOffset());
  for (const int64_t size : TestLengths()) check(kSteps[0], size, RandomOffset());
  // Only weights that begin a cache line bypass the cache.
  for (const int64_t offset : {0, 1}) check(kSteps[1], kLeastStreamBytes / 2 + kSize, offset);
}

TEST_P(AdamTest, MatchesFloat64WithEveryOption) {
  for (const AdamStep& step : kSteps) CheckAgainstFloat64(step, 1003);
}

TEST_P(AdamTest, MatchesFloat64AtEveryLength) {
  for (const int64_t size : TestLengths()) CheckAgainstFloat64(kSteps[0], size);
}

TEST_P(AdamTest, ResultDoesNotDependOnPosition) {
  constexpr int64_t kLong = 1000;
  for (const AdamStep& step : kSteps) {
    const Values values = Random(kLong);
    Tensor whole(values, dtype(), dtype());
    AdamUpdate(step, whole.Spans());
    Tensor pieces(values, dtype(), dtype(), RandomOffset());
    for (int64_t first = 0, size = 1; first < kLong; first += size++) {
      AdamUpdate(step, pieces.Spans(first, std::min(size, kLong - first)));
    }
    ExpectSameBits(pieces, whole);
  }
}

TEST_P(AdamTest, WeightMayOverwriteGradient) {
  for (const Dtype gradient_dtype : GradientDtypes()) {
    for (const int64_t size : TestLengths()) {
      const Values values = Random(size);
      Tensor apart(values, gradient_dtype, dtype());
      AdamUpdate(kSteps[0], apart.Spans());
      Tensor in_place(values, gradient_dtype, dtype(), RandomOffset());
      AdamSpans spans = in_place.Spans();
      spans.weight = in_place.gradient.data();
      AdamUpdate(kSteps[0], spans);
      std::memcpy(in_place.weight.data(), spans.weight, size * SizeOf(dtype()));
      ExpectSameBits(in_place, apart);
    }
  }
}

TEST_P(AdamTest, FirstStepMovesByTheLearningRate) {
  Tensor tensor(Fresh(3), dtype(), dtype());
  AdamUpdate(kPlain, tensor.Spans());
  ExpectAllNear(tensor.master, 0.9, kUlp);
  ExpectAllNear(tensor.exp_avg, 0.3, kUlp);
}

TEST_P(AdamTest, DecayIsDecoupledOnlyInAdamW) {
  for (const bool decoupled : {true, false}) {
    AdamStep step = kPlain;
    step.weight_decay = 0.1;
    step.decoupled = decoupled;
    Tensor tensor(Fresh(0), dtype(), dtype());
    AdamUpdate(step, tensor.Spans());
    ExpectAllNear(tensor.master, decoupled ? 0.99 : 0.9, kUlp);
  }
}

TEST_P(AdamTest, ClipsGradientsNearTheFp32Maximum) {
  AdamStep step = kPlain;
  step.grad_scale = 0x1p-135;
  Tensor tensor(Fresh(0x1p127), Dtype::kFp32, dtype());
  AdamUpdate(step, tensor.Spans());
  ExpectAllNear(tensor.exp_avg, 0.1 * 0x1p-8, kUlp * 0x1p-8);
}

TEST_P(AdamTest, InfiniteMasterStaysInfinite) {
  Tensor tensor(Fresh(0, -kInfinity), dtype(), dtype());
  AdamUpdate(kPlain, tensor.Spans());
  for (int64_t i = 0; i < kSize; ++i) ASSERT_EQ(tensor.weight[i], -kInfinity);
  ExpectAllNear(tensor.exp_avg, 0, 0);
}

TEST_P(AdamTest, NanReachesOnlyItsOwnWeight) {
  for (int64_t bad = 0; bad < kSize; ++bad) {
    Tensor tensor(Fresh(1), dtype(), dtype());
    tensor.gradient.SetBits(bad, 0xffffffff);
    AdamUpdate(kPlain, tensor.Spans());
    for (int64_t i = 0; i < kSize; ++i) ASSERT_EQ(std::isnan(tensor.weight[i]), i == bad);
  }
}

TEST_P(AdamTest, SubnormalStateCountsAsZero) {
  Values values = Fresh(0);
  values.exp_avg.assign(kSize, 0x1p-130);
  values.exp_avg_sq.assign(kSize, 0x1p-127);
  Tensor tensor(values, dtype(), dtype());
  AdamUpdate(kPlain, tensor.Spans());
  ExpectAllNear(tensor.exp_avg, 0, 0);
  ExpectAllNear(tensor.exp_avg_sq, 0, 0);
  ExpectAllNear(tensor.master, 1, 0);
}

TEST_P(AdamTest, DecayingMomentsNeverTurnSubnormal) {
  Tensor tensor(Fresh(1), dtype(), dtype());
  for (AdamStep step = {.lr = 0.1, .beta1 = 0.6, .beta2 = 0.7, .eps = 1e-8}; step.step < 300;
       ++step.step) {
    AdamUpdate(step, tensor.Spans());
    step.grad_scale = 0;
    ASSERT_NE(std::fpclassify(*tensor.exp_avg.floats()), FP_SUBNORMAL) << step.step;
    ASSERT_NE(std::fpclassify(*tensor.exp_avg_sq.floats()), FP_SUBNORMAL) << step.step;
  }
  ExpectAllNear(tensor.exp_avg, 0, 0x1p-124);
  ExpectAllNear(tensor.exp_avg_sq, 0, 0);
}

TEST_P(AdamTest, Fp16SubnormalsAreNotFlushed) {
  for (const double tiny : {0x1p-24, -0x3p-24, 0x3fcp-24}) {
    Tensor tensor(Fresh(tiny, tiny), dtype(), dtype());
    AdamUpdate({.lr = 0, .beta1 = 0, .beta2 = 0.5, .eps = 1e-8}, tensor.Spans());
    ExpectAllNear(tensor.exp_avg, tiny, 0);
    ExpectAllNear(tensor.weight, tiny, 0);
  }
}

TEST_P(AdamTest, IgnoresAndRestoresTheCallersFloatingPointMode) {
  const Values values = Random(kSize);
  Tensor nearest(values, dtype(), dtype());
  AdamUpdate(kSteps[0], nearest.Spans());

  Tensor upward(values, dtype(), dtype());
  ASSERT_EQ(std::fesetround(FE_UPWARD), 0);
  AdamUpdate(kSteps[0], upward.Spans());
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  const volatile float rounded_up = 1 + smallest;
  const volatile float not_flushed = smallest + smallest;
  ASSERT_EQ(std::fesetround(FE_TONEAREST), 0);

  EXPECT_GT(rounded_up, 1);
  EXPECT_GT(not_flushed, 0);
  ExpectSameBits(upward, nearest);
}

INSTANTIATE_TEST_SUITE_P(, AdamTest, testing::ValuesIn(KernelParams()), KernelParamName);

}  // namespace
}  // namespace farstep::kernels
