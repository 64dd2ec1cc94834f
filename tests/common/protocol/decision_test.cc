#include "common/protocol/decision.h"

#include <cmath>
#include <limits>
#include <vector>

#include "common/protocol/group_options.h"
#include "tests/messages.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A job of three tensors, in which each step updates the first few.
class DecisionTest : public testing::Test {
 protected:
  void UseScale(const LossScale& scale) {
    rules.loss_scale = scale;
    progress.set_loss_scale(scale.initial);
  }

  v1::Outcome Step(const std::vector<double>& squares, double average = 1) {
    record.Clear();
    record.add_groups()->set_grad_scale(average);
    for (uint32_t tensor = 0; tensor < squares.size(); ++tensor) {
      record.add_tensors(tensor);
      record.add_tensor_groups(0);
    }
    *record.mutable_progress() = progress;
    v1::Outcome outcome = Decide(rules, squares, record);
    progress = record.progress();
    return outcome;
  }

  // The scale after each step of a script of clean steps ('.') and overflows ('x').
  std::vector<double> Scales(const std::string& script) {
    std::vector<double> scales;
    for (const char step : script) {
      scales.push_back(Step({step == 'x' ? kInfinity : 1}).progress().loss_scale());
    }
    return scales;
  }

  std::vector<int64_t> TensorSteps() const {
    return {progress.tensor_steps().begin(), progress.tensor_steps().end()};
  }

  StepRules rules{.max_skips = 100};
  v1::Progress progress = FromText<v1::Progress>("loss_scale: 1 tensor_steps: [0, 0, 0]");
  v1::Record record;
};

TEST_F(DecisionTest, CountsTheStepOnlyForItsTensors) {
  Step({1, 1});
  Step({1});
  EXPECT_EQ(progress.step(), 2);
  EXPECT_EQ(TensorSteps(), (std::vector<int64_t>{2, 1, 0}));
}

TEST_F(DecisionTest, AStepWithoutTensorsCountsForNothing) {
  EXPECT_FALSE(Step({}).skipped());
  EXPECT_EQ(progress.step(), 0);
}

TEST_F(DecisionTest, ClipsToTheGlobalNormAndNeverScalesUp) {
  rules.max_grad_norm = 1;
  EXPECT_EQ(Step({9, 16}).grad_norm(), 5);
  EXPECT_DOUBLE_EQ(record.groups(0).grad_scale(), 1 / (5 + 1e-6));
  EXPECT_EQ(Step({0.25}).grad_norm(), 0.5);
  EXPECT_EQ(record.groups(0).grad_scale(), 1);
}

TEST_F(DecisionTest, TheNormIsOfTheAveragedUnscaledGradient) {
  UseScale({.initial = 8});
  EXPECT_EQ(Step({48 * 48, 64 * 64}, /*average=*/-0.5).grad_norm(), 5);
  EXPECT_EQ(record.groups(0).grad_scale(), -1.0 / 16);
}

TEST_F(DecisionTest, TheNormDoesNotDependOnTheOrderOfTheTensors) {
  std::vector<double> squares = {0.3, 0.7e-8, 1.1e8};
  std::ranges::sort(squares);
  const double norm = Step(squares).grad_norm();
  while (std::ranges::next_permutation(squares).found) EXPECT_EQ(Step(squares).grad_norm(), norm);
}

TEST_F(DecisionTest, AGradientThatIsNotFiniteSkipsEveryTensorAndIsNamed) {
  for (const double bad : {kInfinity, kNan}) {
    const v1::Outcome outcome = Step({1, bad, 4});
    EXPECT_TRUE(outcome.skipped());
    EXPECT_EQ(outcome.culprit(), 1);
    EXPECT_TRUE(outcome.updated().empty());
    EXPECT_TRUE(record.tensors().empty());
  }
  EXPECT_EQ(progress.step(), 0);
  EXPECT_EQ(TensorSteps(), (std::vector<int64_t>{0, 0, 0}));
}

TEST_F(DecisionTest, AGradientThatUnscalingWouldOverflowIsSkippedUnlessClipped) {
  UseScale({.initial = 0x1p-20});
  const v1::Outcome outcome = Step({1, 1e72, 4});
  EXPECT_TRUE(outcome.skipped());
  EXPECT_EQ(outcome.culprit(), 1);
  rules.max_grad_norm = 1;
  EXPECT_FALSE(Step({1, 1e72, 4}).skipped());
}

TEST_F(DecisionTest, OnlySkipsInARowAreHopeless) {
  rules.max_skips = 2;
  EXPECT_FALSE(Step({kNan}).hopeless());
  Step({1});
  EXPECT_FALSE(Step({kNan}).hopeless());
  EXPECT_TRUE(Step({kNan}).hopeless());
}

TEST_F(DecisionTest, AStaticScaleNeverMoves) {
  UseScale({.initial = 8, .window = 1});
  EXPECT_EQ(Scales(".x."), (std::vector<double>{8, 8, 8}));
}

TEST_F(DecisionTest, ADynamicScaleGrowsAfterAWindowOfCleanSteps) {
  UseScale({.initial = 8, .dynamic = true, .window = 2});
  EXPECT_EQ(Scales("...x.."), (std::vector<double>{8, 16, 16, 8, 8, 16}));
}

TEST_F(DecisionTest, HysteresisForgivesOverflowsAgainOnceTheScaleHasGrown) {
  UseScale({.initial = 16, .dynamic = true, .window = 2, .hysteresis = 2});
  EXPECT_EQ(Scales("x.xx..xx"), (std::vector<double>{16, 16, 8, 4, 4, 8, 8, 4}));
}

TEST_F(DecisionTest, TheStepOnWhichTheScaleGrowsIsUnscaledWithTheOldOne) {
  UseScale({.initial = 8, .dynamic = true, .window = 1});
  const v1::Outcome outcome = Step({64});
  EXPECT_EQ(outcome.loss_scale(), 8);
  EXPECT_EQ(record.groups(0).grad_scale(), 1.0 / 8);
  EXPECT_EQ(progress.loss_scale(), 16);
}

TEST_F(DecisionTest, AnOverflowAtTheMinimumScaleIsHopeless) {
  UseScale({.initial = 0.75, .dynamic = true, .minimum = 0.5});
  EXPECT_FALSE(Step({kInfinity}).hopeless());
  EXPECT_EQ(progress.loss_scale(), 0.5);
  EXPECT_TRUE(Step({kInfinity}).hopeless());
}

TEST_F(DecisionTest, AScaleThatKeepsGrowingStaysValid) {
  UseScale({.initial = 1, .dynamic = true, .window = 1});
  Scales(std::string(2000, '.'));
  EXPECT_OK(CheckProgress(progress));
}

TEST_F(DecisionTest, BadLossScalesAreRefusedByName) {
  EXPECT_OK(CheckLossScale({.initial = 0.25}));
  for (const double initial : {0.0, -1.0, kInfinity, kNan}) {
    EXPECT_FAILS(CheckLossScale({.initial = initial}), kInvalidArgument, "loss scale");
  }
  EXPECT_FAILS(CheckLossScale({.dynamic = true, .minimum = 2}), kInvalidArgument, "minimum");
  EXPECT_FAILS(CheckLossScale({.dynamic = true, .window = 0}), kInvalidArgument, "window");
  EXPECT_FAILS(CheckLossScale({.dynamic = true, .factor = 1}), kInvalidArgument, "factor");
}

TEST_F(DecisionTest, BadHyperParametersAreRefusedByName) {
  for (const auto& [text, name] : {std::pair{"lr: -1", "lr"},
                                   {"eps: nan", "eps"},
                                   {"weight_decay: 1e39", "weight_decay"},
                                   {"beta1: 1", "betas"},
                                   {"beta2: -0.1", "betas"},
                                   {"grad_scale: inf", "scale"}}) {
    EXPECT_FAILS(CheckGroup(FromText<v1::Group>(text)), kInvalidArgument, name);
  }
}

}  // namespace
}  // namespace farstep
