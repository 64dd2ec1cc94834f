#include "kernels/cpu/update.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "farstep/dtype.h"
#include "kernels/cpu/kernels.h"
#include "tests/kernels/rule_tensor.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

constexpr double kUlp = 0x1p-23;
constexpr int64_t kSize = 2 * kInt8Block + 83;
constexpr MomentFormat kFormats[] = {MomentFormat::kFp32, MomentFormat::kBf16, MomentFormat::kInt8};

std::vector<RuleStep> EveryOption() {
  std::vector<RuleStep> steps;
  const auto add = [&](RuleStep step, double lr, double decay, double scale, int64_t count) {
    step.lr = lr;
    step.weight_decay = decay;
    step.grad_scale = scale;
    step.step = count;
    step.average_decay = std::array{0.999, 0.3, 0.0, 1.0, 0.9}[steps.size() % 5];
    step.key = steps.size();
    steps.push_back(step);
  };
  for (const Rule rule : {Rule::kAdam, Rule::kAmsgrad}) {
    add({.rule = rule, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}, 1e-3, 0.01, 1, 1000);
    add({.rule = rule, .beta1 = 0.3, .beta2 = 0.9, .eps = 1e-3, .decoupled = false}, 0.1, 0.1,
        -0.37, 2);
  }
  add({.rule = Rule::kSgd}, 0.1, 0, 1, 1);
  add({.rule = Rule::kSgd}, 0.1, 0.1, -0.37, 5);
  add({.rule = Rule::kMomentumSgd, .momentum = 0.9}, 0.1, 0, 1, 2);
  add({.rule = Rule::kMomentumSgd, .momentum = 0.9, .dampening = 0.5}, 0.1, 0.1, -3, 2);
  add({.rule = Rule::kMomentumSgd, .momentum = 0.9, .dampening = 0.5, .fresh = true}, 0.1, 0.1, 1,
      1);
  add({.rule = Rule::kMomentumSgd, .momentum = 0.8, .nesterov = true}, 0.1, 0.1, 0.37, 2);
  add({.rule = Rule::kMomentumSgd, .momentum = 0.8, .nesterov = true, .fresh = true}, 0.1, 0, 1, 1);
  add({.rule = Rule::kMomentumSgd, .dampening = 0.5}, 0.1, 0.1, 1, 2);
  add({.rule = Rule::kLion, .beta1 = 0.9, .beta2 = 0.99}, 1e-3, 0.1, 1, 3);
  add({.rule = Rule::kLion, .beta1 = 0, .beta2 = 0.4}, 0.1, 0, -0.37, 1);
  add({.rule = Rule::kAdagrad, .eps = 1e-10}, 0.1, 0, 1, 2);
  add({.rule = Rule::kAdagrad, .eps = 0.1, .lr_decay = 0.3}, 0.1, 0.1, -0.37, 9);
  add({.rule = Rule::kAdagrad, .lr_decay = 0.3, .fresh = true}, 0.1, 0, 1, 1);
  return steps;
}

// A value in double, and the sum of its terms' magnitudes, which scales fp32's error if they
// cancel.
struct Sum {
  double value = 0;
  double terms = 0;
};

Sum Exact(double value) { return {value, std::abs(value)}; }
Sum operator+(Sum a, Sum b) { return {a.value + b.value, a.terms + b.terms}; }
Sum operator*(double factor, Sum a) { return {factor * a.value, std::abs(factor) * a.terms}; }
Sum Square(Sum a) { return {a.value * a.value, a.terms * a.terms}; }
Sum OverRoot(Sum a, Sum square, double eps) {
  const double divisor = std::sqrt(square.value) + eps;
  return {a.value / divisor, a.terms / divisor * square.terms / square.value};
}

// The textbook step. Advances the moments `m`, and returns the new master.
Sum Reference(const RuleStep& s, double gradient, Sum w, std::array<Sum, kMostMoments>& m) {
  const bool adam = s.rule == Rule::kAdam || s.rule == Rule::kAmsgrad;
  Sum g = Exact(gradient * s.grad_scale);
  if (s.rule == Rule::kLion || (adam && s.decoupled)) {
    w = (1 - s.lr * s.weight_decay) * w;
  } else {
    g = g + s.weight_decay * w;
  }
  if (adam) {
    m[0] = s.beta1 * m[0] + (1 - s.beta1) * g;
    m[1] = s.beta2 * m[1] + (1 - s.beta2) * Square(g);
    m[2] = {std::max(m[2].value, m[1].value), std::max(m[2].terms, m[1].terms)};
    const Sum m_hat = 1 / (1 - std::pow(s.beta1, s.step)) * m[0];
    const Sum v_hat = 1 / (1 - std::pow(s.beta2, s.step)) * m[s.rule == Rule::kAdam ? 1 : 2];
    return w + -s.lr * OverRoot(m_hat, v_hat, s.eps);
  }
  if (s.rule == Rule::kLion) {
    const Sum mixed = s.beta1 * m[0] + (1 - s.beta1) * g;
    m[0] = s.beta2 * m[0] + (1 - s.beta2) * g;
    const bool sign_is_sure = std::abs(mixed.value) > 4 * kUlp * mixed.terms;
    return w + -s.lr * Sum{std::copysign(1, mixed.value), sign_is_sure ? 1 : 1 / kUlp};
  }
  if (s.rule == Rule::kAdagrad) {
    m[0] = m[0] + Square(g);
    return w + -s.lr / (1 + (s.step - 1) * s.lr_decay) * OverRoot(g, m[0], s.eps);
  }
  if (s.momentum != 0) {
    m[0] = s.fresh ? g : s.momentum * m[0] + (1 - s.dampening) * g;
    g = s.nesterov ? g + s.momentum * m[0] : m[0];
  }
  return w + -s.lr * g;
}

class UpdateTest : public KernelTest {
 protected:
  // The same values for the same `seed`, at a new alignment.
  std::unique_ptr<RuleTensor> Random(const RuleStep& step, MomentFormat format, int64_t size,
                                     uint64_t seed) {
    auto tensor = std::make_unique<RuleTensor>(
        step.rule, format, size, seed % 2 == 0 ? dtype() : Dtype::kFp32, dtype(), RandomOffset());
    std::mt19937_64 random(seed);
    const auto draw = [&] {
      const uint64_t bits = random();
      return std::ldexp(static_cast<float>(static_cast<int32_t>(bits) | 1),
                        static_cast<int>(bits >> 61) - 35);
    };
    for (int64_t i = 0; i < size; ++i) {
      tensor->gradient.Set(i, draw());
      *tensor->master.floats(i) = draw();
      *tensor->average.floats(i) = draw();
    }
    for (int k = 0; k < MomentCount(step.rule) && !step.fresh; ++k) {
      std::vector<float> values(size);
      const bool is_signed = SignOf(step.rule, k) == MomentSign::kSigned;
      for (float& value : values) value = is_signed ? draw() : std::abs(draw());
      tensor->SetMoment(k, values);
    }
    return tensor;
  }

  // Calls check(step, format, seed) for each pair that may be used.
  template <class Check>
  void ForEachCase(const Check& check) {
    for (const RuleStep& step : EveryOption()) {
      for (const MomentFormat format : kFormats) {
        if (!WhyUnsound(step.rule, format).empty()) continue;
        SCOPED_TRACE(testing::Message()
                     << "options " << step.key << ", format " << static_cast<int>(format));
        check(step, format, random_());
        if (HasFailure()) return;
      }
    }
  }

  void CheckAgainstFloat64(const RuleStep& step, MomentFormat format, int64_t size, uint64_t seed) {
    const auto before = Random(step, format, size, seed);
    const auto after = Random(step, format, size, seed);
    Update(step, after->Spans());
    const int count = MomentCount(step.rule);
    std::array<std::vector<float>, kMostMoments> old_moments;
    std::array<std::vector<float>, kMostMoments> new_moments;
    for (int k = 0; k < count; ++k) {
      old_moments[k] = before->Moment(k);
      new_moments[k] = after->Moment(k);
    }
    // The widest spacing of each format, for these values.
    const double spacing = std::array{0.0, 0x1p-7, 0x1p-2}[static_cast<int>(format)];
    for (int64_t i = 0; i < size; ++i) {
      std::array<Sum, kMostMoments> m;
      for (int k = 0; k < count; ++k) m[k] = Exact(old_moments[k][i]);
      const Sum w = Reference(step, before->gradient[i], Exact(before->master[i]), m);
      ASSERT_NEAR(after->master[i], w.value, 6 * kUlp * w.terms) << i << " of " << size;
      for (int k = 0; k < count; ++k) {
        ASSERT_NEAR(new_moments[k][i], m[k].value,
                    6 * kUlp * m[k].terms + spacing * std::abs(m[k].value))
            << "moment " << k << ", " << i << " of " << size;
      }
      const Sum mean =
          step.average_decay * Exact(step.fresh ? before->master[i] : before->average[i]) +
          (1 - step.average_decay) * Exact(after->master[i]);
      ASSERT_NEAR(after->average[i], mean.value, 3 * kUlp * mean.terms) << i << " of " << size;
      ASSERT_EQ(after->weight.Bits(i), Encode(after->master[i], dtype()));
    }
    EXPECT_EQ(after->gradient.AllBits(), before->gradient.AllBits());
  }
};

TEST_P(UpdateTest, MatchesFloat64WithEveryOption) {
  ForEachCase([&](const RuleStep& step, MomentFormat format, uint64_t seed) {
    CheckAgainstFloat64(step, format, kSize, seed);
  });
}

TEST_P(UpdateTest, MatchesFloat64AtEveryLength) {
  for (const int64_t size : TestLengths()) {
    for (const MomentFormat format : kFormats)
      CheckAgainstFloat64(EveryOption()[0], format, size, random_());
  }
}

TEST_P(UpdateTest, ResultDoesNotDependOnRangesAndWeightMayOverwriteGradient) {
  ForEachCase([&](const RuleStep& step, MomentFormat format, uint64_t seed) {
    const auto whole = Random(step, format, kSize, seed);
    Update(step, whole->Spans());
    const auto pieces = Random(step, format, kSize, seed);
    const int64_t width = SizeOf(dtype());
    for (int64_t first = 0, size = 0; first < kSize; first += size) {
      size = std::min(size + MomentAlignment(format), kSize - first);
      RuleSpans spans = pieces->Spans(first, size);
      spans.weight = static_cast<char*>(pieces->gradient.data()) + first * width;
      Update(step, spans);
    }
    std::memcpy(pieces->weight.data(), pieces->gradient.data(), kSize * width);
    EXPECT_EQ(pieces->StateBits(), whole->StateBits());
    EXPECT_EQ(pieces->weight.AllBits(), whole->weight.AllBits());
  });
}

TEST_P(UpdateTest, WeightsAndStateMayBeWrittenApart) {
  ForEachCase([&](const RuleStep& step, MomentFormat format, uint64_t seed) {
    const auto tensor = Random(step, format, kSize, seed);
    const auto state = tensor->StateBits();
    PreviewUpdate(step, tensor->Spans());
    ASSERT_EQ(tensor->StateBits(), state);
    const auto previewed = tensor->weight.AllBits();
    std::memset(tensor->weight.data(), 0, kSize * SizeOf(dtype()));
    Update(step, tensor->Spans());
    EXPECT_EQ(tensor->weight.AllBits(), previewed);

    const auto state_only = Random(step, format, kSize, seed);
    RuleSpans spans = state_only->Spans();
    spans.weight = nullptr;
    Update(step, spans);
    EXPECT_EQ(state_only->StateBits(), tensor->StateBits());
  });
}

// Plain fp32 Adam runs AdamUpdate, so this also compares the two loops.
TEST_P(UpdateTest, AverageChangesNoOtherBit) {
  ForEachCase([&](const RuleStep& step, MomentFormat format, uint64_t seed) {
    const auto with = Random(step, format, kSize, seed);
    Update(step, with->Spans());
    const auto without = Random(step, format, kSize, seed);
    RuleSpans spans = without->Spans();
    spans.average = nullptr;
    Update(step, spans);
    std::copy_n(with->average.floats(), kSize, without->average.floats());
    EXPECT_EQ(without->StateBits(), with->StateBits());
    EXPECT_EQ(without->weight.AllBits(), with->weight.AllBits());
  });
}

TEST_P(UpdateTest, RestartThroughFp32ChangesNoLaterBit) {
  ForEachCase([&](RuleStep step, MomentFormat format, uint64_t seed) {
    const auto steady = Random(step, format, kSize, seed);
    const auto restarted = Random(step, format, kSize, seed);
    for (int round = 0; round < 3; ++round, ++step.step, step.fresh = false) {
      for (int k = 0; k < MomentCount(step.rule); ++k)
        restarted->SetMoment(k, restarted->Moment(k));
      Update(step, steady->Spans());
      Update(step, restarted->Spans());
    }
    EXPECT_EQ(restarted->master.AllBits(), steady->master.AllBits());
    for (int k = 0; k < MomentCount(step.rule); ++k)
      EXPECT_EQ(restarted->Moment(k), steady->Moment(k));
  });
}

TEST_P(UpdateTest, NanReachesOnlyItsOwnWeightAndStaysInTheMoments) {
  ForEachCase([&](RuleStep step, MomentFormat format, uint64_t seed) {
    const auto tensor = Random(step, format, kSize, seed);
    const auto bad = static_cast<int64_t>(seed / 2 % kSize);
    tensor->gradient.SetBits(bad, 0xffffffff);
    Update(step, tensor->Spans());
    const bool stores = step.rule != Rule::kMomentumSgd || step.momentum != 0;
    for (int k = 0; stores && k < MomentCount(step.rule); ++k)
      EXPECT_FALSE(std::isfinite(tensor->Moment(k)[bad]));
    step.fresh = false;
    Update(step, tensor->Spans());
    for (int64_t i = 0; i < kSize; ++i) ASSERT_EQ(std::isfinite(tensor->master[i]), i != bad) << i;
  });
}

TEST_P(UpdateTest, ZeroGradientMovesNothingFromZeroedMemory) {
  ForEachCase([&](RuleStep step, MomentFormat format, uint64_t seed) {
    step.fresh = true;
    step.weight_decay = 0;
    step.eps = 1e-8;
    const auto tensor = Random(step, format, kSize, seed);
    std::memset(tensor->gradient.data(), 0, kSize * SizeOf(tensor->gradient.dtype()));
    const auto masters = tensor->master.AllBits();
    Update(step, tensor->Spans());
    EXPECT_EQ(tensor->master.AllBits(), masters);
    for (int k = 0; k < MomentCount(step.rule); ++k)
      EXPECT_EQ(tensor->Moment(k), std::vector<float>(kSize));
  });
}

INSTANTIATE_TEST_SUITE_P(, UpdateTest, testing::ValuesIn(KernelParams()), KernelParamName);

}  // namespace
}  // namespace farstep::kernels
