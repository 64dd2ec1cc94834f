#include "kernels/cpu/moments.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/update.h"
#include "tests/kernels/rule_tensor.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

using enum MomentFormat;
using Values = std::vector<float>;

constexpr MomentFormat kSmallFormats[] = {kBf16, kInt8};
constexpr RuleStep kAdam = {.lr = 1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-30};

// A master and a slot take 6 bytes, and a server's bookkeeping 0.1.
static_assert(6.1 + 2 * MomentBytes(kBf16, 1 << 18) / 0x1p18 <= 10.2);
static_assert(6.1 + 2 * MomentBytes(kInt8, 1 << 18) / 0x1p18 <= 8.5);

std::vector<uint32_t> Encoded(const Values& values, MomentFormat format, MomentSign sign) {
  std::vector<uint32_t> words((MomentBytes(format, std::ssize(values)) + 3) / 4);
  EncodeMoments(values.data(), std::ssize(values), format, sign, words.data());
  return words;
}

Values Rounded(const Values& values, MomentFormat format, MomentSign sign) {
  Values rounded(values.size());
  DecodeMoments(Encoded(values, format, sign).data(), format, sign, 0, std::ssize(values),
                rounded.data());
  return rounded;
}

// An int8 element, from the description in moments.h.
float ReadInt8(const std::vector<uint32_t>& words, MomentSign sign, int64_t i) {
  const uint32_t* block = &words[i / 256 * 72];
  const int64_t group = i % 16;
  const int64_t row = i % 256 / 16;
  const uint32_t header = block[group / 2] >> group % 2 * 16 & 0xffff;
  const uint32_t byte = block[8 + row / 4 * 16 + group] >> row % 4 * 8 & 0xff;
  const uint32_t code = sign == MomentSign::kSigned ? byte & 0x7f : byte;
  const uint32_t bits = (header >> 3 << 18) + ((code - 1) << (16 + header % 8));
  const float magnitude = code == 0 ? 0 : std::bit_cast<float>(bits);
  return byte == code ? magnitude : -magnitude;
}

double Mean(int64_t size, const std::function<double(int64_t)>& term) {
  double sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += term(i);
  return sum / static_cast<double>(size);
}

// The mean of actual / expected, and the root mean square of its distance from 1.
struct Ratio {
  Ratio(const Values& actual, const Values& expected) {
    const auto ratio = [&](int64_t i) { return static_cast<double>(actual[i]) / expected[i]; };
    mean = Mean(std::ssize(actual), ratio);
    spread =
        std::sqrt(Mean(std::ssize(actual), [&](int64_t i) { return std::pow(ratio(i) - 1, 2); }));
  }

  double mean;
  double spread;
};

class MomentsTest : public ForcedTest, public testing::WithParamInterface<std::string_view> {
 protected:
  MomentsTest() : ForcedTest(GetParam()) {
    std::normal_distribution<float> normal;
    std::ranges::generate(normals_, [&] { return normal(random_); });
  }

  Values Draw(int64_t size, int lowest, int highest, MomentSign sign) {
    Values values;
    for (const double value : RandomValues(size, lowest, highest)) {
      values.push_back(static_cast<float>(sign == MomentSign::kSigned ? value : std::abs(value)));
    }
    return values;
  }

  // Gives `exact` and `small` the same gradients, normal with a deviation of scale(step, i).
  // Returns the size of the error in the moves of the masters over that of the moves, and the slope
  // of the one's moves on the other's.
  struct Moves {
    double error;
    double slope;
  };
  template <class Scale>
  Moves Train(RuleStep step, int64_t steps, RuleTensor& exact, RuleTensor& small,
              const Scale& scale) {
    const int64_t size = exact.size();
    step.key = random_();
    double squares = 0;
    double products = 0;
    double errors = 0;
    float* gradient = exact.gradient.floats();
    for (const int64_t end = step.step + steps; step.step < end; ++step.step) {
      const float* normal = &normals_[random_() % (normals_.size() - size)];
      for (int64_t i = 0; i < size; ++i) gradient[i] = normal[i] * scale(step.step, i);
      for (RuleTensor* tensor : {&exact, &small}) {
        std::memset(tensor->master.data(), 0, size * sizeof(float));
        RuleSpans spans = tensor->Spans();
        spans.gradient = gradient;
        spans.average = nullptr;
        Update(step, spans);
      }
      if (step.step % 16 != 0) continue;
      for (int64_t i = 0; i < size; ++i) {
        const double wanted = *exact.master.floats(i);
        const double got = *small.master.floats(i);
        squares += wanted * wanted;
        products += wanted * got;
        errors += (got - wanted) * (got - wanted);
      }
    }
    return {std::sqrt(errors / squares), products / squares};
  }

  Values normals_ = Values(1 << 15);
};

TEST_P(MomentsTest, RoundsToNearestAndKeepsDecodedValues) {
  for (const MomentSign sign : {MomentSign::kSigned, MomentSign::kUnsigned}) {
    for (int span = 1; span <= 252; span += 1 + span / 8) {
      const int lowest = -126 + static_cast<int>(random_() % (253 - span));
      Values values = Draw(1 + static_cast<int64_t>(random_() % 700), lowest, lowest + span, sign);
      for (size_t i = 0; i < values.size(); i += 7) values[i] = 0;
      EXPECT_EQ(Rounded(values, kFp32, sign), values);
      for (const MomentFormat format : kSmallFormats) {
        const Values rounded = Rounded(values, format, sign);
        ASSERT_EQ(Rounded(rounded, format, sign), rounded) << span;
        // The codes are spread over the span's exponents, in a power of two for each.
        const bool is_signed = sign == MomentSign::kSigned;
        const int codes =
            format == kBf16
                ? 128
                : std::clamp<int>(std::bit_floor((is_signed ? 125U : 253U) / (span + 0U)),
                                  is_signed ? 4 : 1, 32);
        const double floor = is_signed && format == kInt8 ? std::ldexp(1, lowest + span - 31) : 0;
        for (size_t i = 0; i < values.size(); ++i) {
          ASSERT_NEAR(rounded[i], values[i], std::max(std::abs(values[i]) * 0.5 / codes, floor))
              << span;
          ASSERT_TRUE(values[i] != 0 || rounded[i] == 0);
        }
      }
    }
  }
}

TEST_P(MomentsTest, Int8IsAsDescribedInAnyRangeAndOnEveryInstructionSet) {
  for (const MomentSign sign : {MomentSign::kSigned, MomentSign::kUnsigned}) {
    for (const int span : {1, 5, 40, 200}) {
      const Values values = Draw(700, -100, span - 100, sign);
      const std::vector<uint32_t> words = Encoded(values, kInt8, sign);
      const auto first = static_cast<int64_t>(random_() % 300);
      Array read(Dtype::kFp32, 400, RandomOffset());
      DecodeMoments(words.data(), kInt8, sign, first, read.size(), read.floats());
      for (int64_t i = 0; i < read.size(); ++i)
        ASSERT_EQ(read[i], ReadInt8(words, sign, first + i));

      ASSERT_TRUE(ForceInstructionSet(AvailableInstructionSets().back()));
      EXPECT_EQ(Encoded(values, kInt8, sign), words);
      ASSERT_TRUE(ForceInstructionSet(GetParam()));
    }
  }
}

TEST_P(MomentsTest, Int8HoldsTheEndsOfFp32InOneGroup) {
  using Limits = std::numeric_limits<float>;
  Values values(kInt8Block);
  values[0] = Limits::infinity();
  values[16] = Limits::min();
  values[32] = 1;
  values[1] = Limits::denorm_min();
  values[17] = 1.0078125F;
  values[2] = std::bit_cast<float>(0xffffffff);
  Values expected = values;
  expected[1] = 0;
  expected[2] = Limits::infinity();
  EXPECT_EQ(Rounded(values, kInt8, MomentSign::kUnsigned), expected);
  EXPECT_TRUE(std::isnan(Rounded(values, kInt8, MomentSign::kSigned)[2]));
}

// Both moments land a quarter of the way from 1 to the next value of either format.
TEST_P(MomentsTest, RoundingIsUnbiasedAndIndependent) {
  constexpr int64_t kSize = 1 << 14;
  for (const MomentFormat format : kSmallFormats) {
    const auto rounds_up = [&](uint64_t key, int64_t count, int64_t first, int moment) {
      RuleTensor tensor(Rule::kAdam, format, kSize);
      std::fill_n(tensor.gradient.floats(), kSize, moment == 0 ? 1 + 0x1p-9F : 1 + 0x1p-10F);
      RuleSpans spans = tensor.Spans();
      spans.first = first;
      Update({.step = count, .key = key}, spans);
      Values ups = tensor.Moment(moment);
      for (float& up : ups) up = (up - 1) * 128;
      return ups;
    };
    const uint64_t key = random_();
    const Values ups = rounds_up(key, 1, 0, 0);
    EXPECT_EQ(rounds_up(key, 1, 0, 0), ups);
    std::vector<Values> others = {rounds_up(key + 1, 1, 0, 0), rounds_up(key, 2, 0, 0),
                                  rounds_up(key, 1, kSize, 0), rounds_up(key, 1, 0, 1)};
    for (const int lag : {1, 16, 32, 48, 64, 256}) {
      std::ranges::rotate_copy(ups, ups.begin() + lag, others.emplace_back(kSize).begin());
    }
    // Five standard errors.
    for (const Values& other : others) {
      EXPECT_NEAR(Mean(kSize, [&](int64_t i) { return other[i]; }), 0.25, 0.017);
      EXPECT_NEAR(Mean(kSize, [&](int64_t i) { return other[i] * ups[i]; }), 0.0625, 0.011);
    }
  }
}

TEST_P(MomentsTest, SecondMomentDecaysAtTheRightRateUnderSmallGradients) {
  constexpr int64_t kSize = 1024;
  for (const MomentFormat format : kSmallFormats) {
    RuleTensor exact(Rule::kAdam, kFp32, kSize);
    RuleTensor small(Rule::kAdam, format, kSize);
    small.SetMoment(1, Draw(kSize, -1, 1, MomentSign::kUnsigned));
    exact.SetMoment(1, small.Moment(1));
    // Rounding to nearest would end 20 times too large.
    Train(kAdam, 3000, exact, small, [](int64_t /*step*/, int64_t /*i*/) { return 0.01F; });
    const Ratio ratio(small.Moment(1), exact.Moment(1));
    EXPECT_NEAR(ratio.mean, 1, format == kBf16 ? 0.02 : 0.04);
    EXPECT_LT(ratio.spread, format == kBf16 ? 0.16 : 0.2);
  }
}

TEST_P(MomentsTest, EveryRuleMovesAsItDoesInFp32) {
  struct Case {
    RuleStep step;
    double bf16_error;
    double int8_error;
  };
  const Case cases[] = {
      {kAdam, 0.025, 0.08},
      {{.rule = Rule::kAmsgrad, .lr = 1, .beta1 = 0.9, .beta2 = 0.999}, 0.025, 0},
      {{.rule = Rule::kMomentumSgd, .lr = 1, .momentum = 0.9}, 0.01, 0.06},
      // A sign that flips is off by 2, so this is a share of 0.6% and of 4%.
      {{.rule = Rule::kLion, .lr = 1, .beta1 = 0.9, .beta2 = 0.99}, 0.15, 0.4},
      {{.rule = Rule::kAdagrad, .lr = 1}, 0.02, 0.04},
  };
  for (const Case& each : cases) {
    for (const MomentFormat format : kSmallFormats) {
      if (!WhyUnsound(each.step.rule, format).empty()) continue;
      RuleTensor exact(each.step.rule, kFp32, 256);
      RuleTensor small(each.step.rule, format, 256);
      const Moves moves = Train(each.step, 2000, exact, small, [](int64_t /*step*/, int64_t i) {
        return 1e-3F * static_cast<float>(1 + i % 3);
      });
      const double bound = format == kBf16 ? each.bf16_error : each.int8_error;
      EXPECT_LT(moves.error, bound) << static_cast<int>(each.step.rule);
      EXPECT_NEAR(moves.slope, 1, bound / 4) << static_cast<int>(each.step.rule);
    }
  }
}

// Each group has one element whose gradients are far from its neighbours', always or once.
TEST_P(MomentsTest, OutlierDoesNotRuinItsGroup) {
  for (const float factor : {1e3F, 1e6F, 1e-6F}) {
    for (const bool once : {false, true}) {
      RuleTensor exact(Rule::kAdam, kFp32, 256);
      RuleTensor small(Rule::kAdam, kInt8, 256);
      const Moves moves = Train(kAdam, 1000, exact, small, [&](int64_t step, int64_t i) {
        return i < kInt8Groups && (!once || step == 100) ? factor : 1;
      });
      EXPECT_LT(moves.error, 0.25) << factor;
      EXPECT_NEAR(moves.slope, 1, 0.06) << factor;
    }
  }
}

// With eps next to nothing, a second moment that was lost would make a move of 1e30.
TEST_P(MomentsTest, NoOutlierBlowsUpANeighboursStep) {
  RuleTensor tensor(Rule::kAdam, kInt8, kInt8Block);
  const Values gradient = Draw(kInt8Block, -55, 60, MomentSign::kSigned);
  std::ranges::copy(gradient, tensor.gradient.floats());
  for (RuleStep step = kAdam; step.step < 100; ++step.step) {
    std::fill_n(tensor.master.floats(), kInt8Block, 0);
    Update(step, tensor.Spans());
    for (const float v : tensor.Moment(1)) ASSERT_GT(v, 0);
    for (int64_t i = 0; i < kInt8Block; ++i) ASSERT_LT(std::abs(tensor.master[i]), 5) << step.step;
    step.grad_scale = step.step < 20 ? 1 : 0;
  }
}

TEST_P(MomentsTest, AmsgradsMaximumNeverFallsInBf16) {
  RuleTensor tensor(Rule::kAmsgrad, kBf16, 256);
  Values last = tensor.Moment(2);
  for (RuleStep step = {.rule = Rule::kAmsgrad, .beta2 = 0.99}; step.step < 100; ++step.step) {
    std::copy_n(&normals_[step.step * 256], 256, tensor.gradient.floats());
    Update(step, tensor.Spans());
    const Values v = tensor.Moment(1);
    const Values top = tensor.Moment(2);
    for (size_t i = 0; i < v.size(); ++i) ASSERT_EQ(top[i], std::max(last[i], v[i]));
    last = top;
  }
}

INSTANTIATE_TEST_SUITE_P(, MomentsTest, testing::ValuesIn(AvailableInstructionSets()),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace farstep::kernels
