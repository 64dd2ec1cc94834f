// Lost messages, interrupted trainers and restarted servers.

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>

#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

// A named job with one tensor on each of two servers, one step in.
class FaultsTest : public TransportTest {
 protected:
  FaultsTest() {
    JobOptions options = cluster.Options("run");
    options.interrupted = [this] { return interrupt_ && interrupt_(); };
    trainer.emplace(options);
    trainer->Add("a", {1});
    trainer->Add("b", {1});
    EXPECT_OK(Step(*trainer));
  }

  static absl::Status Step(Trainer& stepper, double gradient = 1) {
    StepOptions options = Plain();
    options.state = "after step " + std::to_string(stepper->progress().step + 1);
    return stepper.Step({{0, {gradient}}, {1, {gradient}}}, options).status();
  }

  // Takes a step whose calls of `method` never reach the servers from `first_deaf` on, and
  // interrupts it once one has been lost and `ready` holds.
  void InterruptStep(
      const std::string& method, int first_deaf, double gradient,
      const std::function<bool()>& ready = [] { return true; }) {
    for (int i = first_deaf; i < 2; ++i) cluster.Inject(i, method, Fault::kDropRequest, kAlways);
    interrupt_ = [&] { return cluster.Fired() > 0 && ready(); };
    EXPECT_FAILS(Step(*trainer, gradient), kCancelled, "interrupted");
    interrupt_ = nullptr;
    for (int i = first_deaf; i < 2; ++i) cluster.Inject(i, method, Fault::kDropRequest, 0);
  }

  // Expects the state that so many steps with a gradient of one give.
  void ExpectSteps(Trainer& stepper, int steps) const {
    const double master = 1 - 0.1 * steps;
    const double m = 1 - std::pow(0.9, steps);
    const double v = 1 - std::pow(0.999, steps);
    EXPECT_TRUE(Near(stepper.ReadAll(), {master, m, v, master, m, v}));
    EXPECT_EQ(stepper->progress().step, steps);
    EXPECT_EQ(cluster.Inspect(0).step, steps);
    EXPECT_EQ(cluster.Inspect(1).step, steps);
  }

  JobOptions Resuming() const { return cluster.Options("run", Resume::kYes); }

  Cluster cluster{GetParam(), 2};
  std::optional<Trainer> trainer;

 private:
  std::function<bool()> interrupt_;
};
FARSTEP_ON_EACH_TRANSPORT(FaultsTest);

TEST_P(FaultsTest, AStepAppliesOnceWhicheverRequestOrReplyIsLost) {
  int steps = 1;
  for (const char* method : {"Push", "Seal", "Commit", "Pull"}) {
    for (const Fault fault : {Fault::kDropRequest, Fault::kDropReply}) {
      SCOPED_TRACE(method);
      const int fired = cluster.Fired();
      cluster.Inject(steps % 2, method, fault, 2);
      ASSERT_OK(Step(*trainer));
      EXPECT_EQ(cluster.Fired(), fired + 2);
      ExpectSteps(*trainer, ++steps);
    }
  }
}

TEST_P(FaultsTest, ARepeatedFrameIsNotSummedTwice) {
  cluster.Inject(0, "Push", Fault::kDropReply, 3);
  ASSERT_OK(trainer->Push(0, {1}, /*sum=*/true));
  ASSERT_OK(trainer->Push(0, {2}, /*sum=*/true));
  EXPECT_EQ(cluster.Fired(), 3);
  EXPECT_EQ(trainer->Commit({{0}}).value().grad_norm, 3);
}

TEST_P(FaultsTest, ATakeOverAndARegistrationSurviveLostReplies) {
  for (const char* method : {"Attach", "Discard"}) cluster.Inject(1, method, Fault::kDropReply);
  Trainer heir(Resuming());
  cluster.Inject(0, "Register", Fault::kDropReply);
  EXPECT_OK(heir->Add({{"c", {1}}}));
  EXPECT_EQ(cluster.Fired(), 3);
  EXPECT_EQ(cluster.Inspect(0).parameters + cluster.Inspect(1).parameters, 3);
  ASSERT_OK(Step(heir));
  ExpectSteps(heir, 2);
}

TEST_P(FaultsTest, AStepInterruptedInItsPushIsAbandoned) {
  InterruptStep("Push", 1, /*gradient=*/100);
  ASSERT_OK(Step(*trainer));
  ExpectSteps(*trainer, 2);
}

TEST_P(FaultsTest, AStepInterruptedInItsSealIsAbandoned) {
  InterruptStep("Seal", 1, /*gradient=*/100);
  ASSERT_OK(Step(*trainer));
  ExpectSteps(*trainer, 2);
}

TEST_P(FaultsTest, AStepInterruptedInItsCommitIsCompletedByTheNextCall) {
  InterruptStep("Commit", 1, /*gradient=*/1, [&] { return cluster.Inspect(0).step == 2; });
  ASSERT_OK(Step(*trainer));
  ExpectSteps(*trainer, 3);
}

TEST_P(FaultsTest, WeightsThatAnInterruptedPullLeftOldAreNoEdit) {
  InterruptStep("Pull", 1, /*gradient=*/1);
  ASSERT_OK(Step(*trainer));
  ExpectSteps(*trainer, 3);
}

TEST_P(FaultsTest, AChangeThatNoCommitFollowedLosesTheJob) {
  float moment = 7;
  const Buffer buffer{1, &moment};
  ASSERT_OK((*trainer)->Write(State::kExpAvg, {&buffer, 1}).Wait());
  // The first refusal must not clear the way for the second.
  for (int i = 0; i < 2; ++i) EXPECT_FAILS(Job::Open(Resuming()), kDataLoss, "no step committed");
}

TEST_P(FaultsTest, AWriteOutlastsAnOrderlyClose) {
  float moment = 7;
  const Buffer buffer{1, &moment};
  ASSERT_OK((*trainer)->Write(State::kExpAvg, {&buffer, 1}).Wait());
  trainer.reset();
  EXPECT_TRUE(Near(Trainer(Resuming()).Read(State::kExpAvg, 1), {7}));
}

TEST_P(FaultsTest, AnAbandonedWriteIsNotMadeWholeByAClose) {
  float moment = 7;
  const Buffer buffer{1, &moment};
  ASSERT_OK((*trainer)->Write(State::kExpAvg, {&buffer, 1}).Wait());
  (*trainer)->Abort("interrupted");
  ASSERT_OK((*trainer)->Settle());
  trainer.reset();
  EXPECT_FAILS(Job::Open(Resuming()), kDataLoss, "no step committed");
}

TEST_P(FaultsTest, AWriteIsWholeOnlyOnceEveryRankHasFinished) {
  trainer.reset();
  OnRanks(Resuming(), 2, [](const JobOptions& options) {
    Trainer rank(options);
    float moment = 7;
    const Buffer buffer{1, &moment};
    if (options.rank == 0) {
      EXPECT_OK(rank->Write(State::kExpAvg, {&buffer, 1}).Wait());
    }
    EXPECT_OK(rank->Add({}));
    if (options.rank == 1) rank->Abort("it died before it had written its part");
  });
  EXPECT_FAILS(Job::Open(Resuming()), kDataLoss, "no step committed");
}

TEST_P(FaultsTest, AnEditSurvivesWithItsCommitThoughOnlyOneServerHeardThat) {
  for (const int tensor : {0, 1}) trainer->weight(tensor).Set(0, 0.5);
  InterruptStep("Commit", 1, /*gradient=*/1, [&] { return cluster.Inspect(0).step == 2; });
  Trainer heir(Resuming());
  for (const int tensor : {0, 1}) EXPECT_TRUE(Near(heir.Read(State::kMaster, tensor), {0.4}));
}

TEST_P(FaultsTest, ResumingFencesTheEarlierTrainerAndDropsItsGradients) {
  ASSERT_OK(trainer->Push(0, {100}, /*sum=*/true));
  Trainer heir(Resuming());
  EXPECT_FAILS(Step(*trainer), kAborted, "fenced");
  trainer.reset();
  EXPECT_EQ(heir->resumed_states(), std::vector<std::string>{"after step 1"});
  EXPECT_NEAR(heir.weight(0)[0], 0.9, 0x1p-9);
  ASSERT_OK(Step(heir));
  ExpectSteps(heir, 2);
}

TEST_P(FaultsTest, AFencedTrainerCannotRemoveItsHeirsJob) {
  Trainer heir(Resuming());
  EXPECT_FAILS((*trainer)->Close(/*remove=*/true), kAborted, "fenced");
  ASSERT_OK(Step(heir));
  ExpectSteps(heir, 2);
}

TEST_P(FaultsTest, ResumingReplaysACommitThatReachedOnlyOneServer) {
  InterruptStep("Commit", 1, /*gradient=*/1, [&] { return cluster.Inspect(0).step == 2; });
  trainer.reset();
  Trainer heir(Resuming());
  ExpectSteps(heir, 2);
  EXPECT_EQ(heir->resumed_states(), std::vector<std::string>{"after step 2"});
  ASSERT_OK(Step(heir));
  ExpectSteps(heir, 3);
}

TEST_P(FaultsTest, ResumingDiscardsASealedStepThatNoServerCommitted) {
  cluster.Inject(0, "Commit", Fault::kDropRequest, kAlways);
  cluster.Inject(1, "Commit", Fault::kDropRequest, kAlways);
  JobOptions options = Resuming();
  bool interrupted = false;
  options.interrupted = [&] { return cluster.Fired() > 0 && !std::exchange(interrupted, true); };
  Trainer doomed(options);
  EXPECT_FAILS(Step(doomed, /*gradient=*/100), kCancelled, "interrupted");
  // Commits stay lost until the fence is up, since one may still be on its way.
  Trainer heir(Resuming());
  for (const int server : {0, 1}) cluster.Inject(server, "Commit", Fault::kDropRequest, 0);
  EXPECT_FAILS(doomed->Settle(), kAborted, "fenced");
  ExpectSteps(heir, 1);
  ASSERT_OK(Step(heir));
  ExpectSteps(heir, 2);
}

TEST_P(FaultsTest, ResumingTakesTheServersInAnyOrderButNeedsAll) {
  JobOptions options = Resuming();
  std::ranges::reverse(options.servers);
  JobOptions partial = options;
  partial.servers.pop_back();
  EXPECT_FAILS(Job::Open(partial), kInvalidArgument, "list all of them");
  ASSERT_OK(Step(*trainer));
  Trainer heir(options);
  ASSERT_OK(Step(heir));
  ExpectSteps(heir, 3);
}

TEST_P(FaultsTest, ResumingDropsTensorsThatNoStepCounts) {
  trainer->Add("late", {1});
  Trainer heir(Resuming());
  EXPECT_EQ(heir->tensors().size(), 2);
  EXPECT_EQ(cluster.Inspect(0).parameters + cluster.Inspect(1).parameters, 2);
}

TEST_P(FaultsTest, AServerThatRestartedEmptyIsNamed) {
  cluster.Restart(1);
  const std::string address = Resuming().servers[1];
  EXPECT_FAILS(Step(*trainer), kNotFound, address + ": the server has restarted");
  EXPECT_FAILS(Job::Open(cluster.Options("run", Resume::kIfPresent)), kDataLoss, address);
  EXPECT_EQ(cluster.Inspect(0).step, 1);
}

TEST_P(FaultsTest, ResumingNeverStartsAfreshUnlessAllowedTo) {
  cluster.Restart(0);
  cluster.Restart(1);
  EXPECT_FAILS(Job::Open(Resuming()), kNotFound, "restarted empty");
  EXPECT_EQ(cluster.Inspect(0).jobs, 0);
  Trainer fresh(cluster.Options("run", Resume::kIfPresent));
  EXPECT_TRUE(fresh->resumed_states().empty());
  EXPECT_EQ(cluster.Inspect(0).jobs, 1);
}

TEST_P(FaultsTest, AServerThatStaysOutOfReachIsNamed) {
  cluster.Inject(1, "Describe", Fault::kDropRequest, kAlways);
  JobOptions options = cluster.Options();
  options.servers.erase(options.servers.begin());
  options.timeout = 0.3;
  const absl::Status status = Job::Open(options).status();
  // On a busy machine the last try can outlast the timeout.
  const auto code =
      absl::IsDeadlineExceeded(status) ? status.code() : absl::StatusCode::kUnavailable;
  EXPECT_TRUE(HasCode(status, code, "server " + options.servers[0]));
}

}  // namespace
}  // namespace farstep
