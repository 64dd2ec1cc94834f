// A job with early weights, whose one worker is held between the two passes. The oracle is the same
// job without them, bit for bit.

#include <future>

#include "common/base/status.h"
#include "server/job/job.h"
#include "tests/kernels/support.h"
#include "tests/messages.h"
#include "tests/statuses.h"

namespace farstep::server {
namespace {

constexpr int kEarlySize = 5001;
constexpr const char* kLikely = "lr: 0.001 beta1: 0.9 beta2: 0.99 eps: 1e-8 grad_scale: 1";
constexpr const char* kClipped = "lr: 0.001 beta1: 0.9 beta2: 0.99 eps: 1e-8 grad_scale: 0.3";
const std::string kExpecting = fmt::format("pieces {{ expected: 1 }} expected {{ {} }}", kLikely);

// A job of one bf16 tensor.
class SmallJob {
 public:
  explicit SmallJob(bool early_weights) {
    EXPECT_OK(Send(&Job::Register,
                   fmt::format("revision: 1 tensors {{ name: 'w' shape: {} dtype: DTYPE_BF16 "
                               "placement: 0 early_weights: {} }}",
                               kEarlySize, early_weights)));
    EXPECT_OK(Push("field: FIELD_WEIGHT pieces {}", 1));
  }
  ~SmallJob() {
    Release();
    Drain();
  }

  template <typename Request, typename Reply, typename Part>
  absl::Status Send(absl::Status (Part::*method)(const Request&, Reply&, const Call&),
                    const std::string& text, const ByteSpans& payload = {}) {
    auto request = FromText<Request>(text);
    *request.mutable_stamp() = stamp_;
    Reply reply;
    const Call call = CallOf(request, reply, payload);
    if constexpr (std::is_same_v<Part, Job>) {
      FARSTEP_RETURN_IF_ERROR((*job.*method)(request, reply, call));
    } else {
      FARSTEP_RETURN_IF_ERROR((job->snapshots().*method)(request, reply, call));
    }
    if constexpr (std::is_same_v<Reply, v1::PullReply>) last_pull = reply;
    return absl::OkStatus();
  }

  absl::Status Push(const std::string& text, int pattern) {
    std::vector<double> values(kEarlySize);
    for (int i = 0; i < kEarlySize; ++i) values[i] = (i * pattern % 23 - 11) / 8.0;
    kernels::Array array(Dtype::kBf16, values);
    FARSTEP_RETURN_IF_ERROR(
        Send(&Job::Push, fmt::format("sequence: {} {}", frames_, text),
             {{static_cast<std::byte*>(array.data()), 2 * size_t{kEarlySize}}}));
    ++frames_;
    return absl::OkStatus();
  }
  absl::Status Gradient(int pattern, const std::string& pieces = "pieces {}") {
    return Push("field: FIELD_GRADIENT " + pieces, pattern);
  }

  // A null `group` skips the step.
  void Commit(const char* group = kLikely) {
    ASSERT_OK(Send(&Job::Seal, fmt::format("frames: {} tensors: 0", std::exchange(frames_, 0))));
    const std::string update =
        group ? fmt::format("groups {{ {} }} tensors: 0 tensor_groups: 0", group) : "";
    if (group != nullptr) ++steps;
    ASSERT_OK(Send(&Job::Commit,
                   fmt::format("record {{ {} progress {{ loss_scale: 1 tensor_steps: {} }} }}",
                               update, steps)));
    stamp_.set_attempt(++version_);
  }

  // The worker gets as far as the weights, and stays there until Release.
  void CommitAndHold(const char* group = kLikely) {
    Drain();
    const auto before = Block();
    Commit(group);
    // Batches take turns, so this comes before any that the first pass queues.
    hold_ = Block();
    before->set_value();
    held_future_.wait();
  }
  void Release() {
    if (hold_) std::exchange(hold_, nullptr)->set_value();
  }
  // A task may queue one more.
  void Drain() {
    for (int i = 0; i < 3; ++i) {
      const auto done = std::make_shared<std::promise<void>>();
      workers_.Run(0, 1, [done](size_t) { done->set_value(); });
      done->get_future().wait();
    }
  }

  absl::StatusOr<std::string> Pull(const std::string& text) {
    FARSTEP_RETURN_IF_ERROR(Send(&Job::Pull, fmt::format("version: {} {}", version_, text)));
    return pulled_;
  }
  absl::StatusOr<std::string> Weights() { return Pull("field: FIELD_WEIGHT pieces {}"); }
  std::string Everything() {
    return Weights().value() + Pull("field: FIELD_STATE pieces {}").value();
  }

  absl::Status Close() {
    v1::SwitchRequest request;
    return job->DrainAndClose(stamp_, absl::NotFoundError("moved"), CallOf(request, request, {}));
  }

 private:
  // While the worker is held, a call that would wait fails at once.
  Call CallOf(const google::protobuf::Message& request, google::protobuf::Message& reply,
              const ByteSpans& payload) {
    return {.request = request,
            .reply = reply,
            .payload = payload,
            .deliver =
                [this](const ByteSpans& parts) {
                  pulled_.resize(SizeOf(parts));
                  PartReader(parts).CopyTo(pulled_.data(), std::ssize(pulled_));
                  return absl::OkStatus();
                },
            .deadline = Clock::now() + Seconds(hold_ ? 0 : 60)};
  }

  std::shared_ptr<std::promise<void>> Block() {
    const auto reached = std::make_shared<std::promise<void>>();
    auto released = std::make_shared<std::promise<void>>();
    held_future_ = reached->get_future();
    workers_.Run(0, 1, [reached, go_on = released->get_future().share()](size_t) {
      reached->set_value();
      go_on.wait();
    });
    return released;
  }

  Workers workers_{1};
  MemoryBudget memory_{16 << 20, workers_};
  const DataDir data_dir_{nullptr};
  const absl::StatusOr<Connector> no_peers_;
  v1::Stamp stamp_ = FromText<v1::Stamp>("job: 7 epoch { number: 1 }");
  int frames_ = 0;
  int version_ = 0;
  std::string pulled_;
  std::shared_ptr<std::promise<void>> hold_;
  std::future<void> held_future_;

 public:
  const std::shared_ptr<Job> job = std::make_shared<Job>(
      FromText<v1::CreateRequest>("stamp { job: 7 epoch { number: 1 } } ranks: 1 servers: 'a:1'"),
      std::weak_ptr<Job>(), Storage{memory_, nullptr}, workers_, data_dir_, no_peers_,
      [](const absl::Status&) {});
  int steps = 0;
  v1::PullReply last_pull;
};

class EarlyWeightsTest : public testing::Test {
 protected:
  void Both(const std::function<void(SmallJob&)>& action) {
    action(plain);
    action(early);
  }

  // Leaves `early` with the step's weights, and without its state.
  void StepAndHold(const std::string& pieces = "pieces {}", int pushes = 1) {
    Both([&](SmallJob& each) {
      for (int i = 0; i < pushes; ++i) ASSERT_OK(each.Gradient(3 + i, pieces));
    });
    plain.Commit();
    early.CommitAndHold();
  }

  // Prepares the weights for kLikely.
  void PushExpecting(int pattern) {
    Both([&](SmallJob& each) { ASSERT_OK(each.Gradient(pattern, kExpecting)); });
    early.Drain();
  }

  void ExpectTheSame() {
    early.Release();
    EXPECT_TRUE(early.Everything() == plain.Everything());
  }
  void ExpectPredicted(int used, int wasted) {
    EXPECT_EQ(early.job->stats().predicted, used * kEarlySize);
    EXPECT_EQ(early.job->stats().mispredicted, wasted * kEarlySize);
    EXPECT_EQ(plain.job->stats().predicted + plain.job->stats().mispredicted, 0);
  }

  SmallJob plain{false};
  SmallJob early{true};
};

#define EXPECT_WAITS(call) EXPECT_FAILS(call, kDeadlineExceeded, "the update of chunk 0")

TEST_F(EarlyWeightsTest, TheSecondSlotIsAdmittedWithTheTensor) {
  // In whole pages.
  EXPECT_NEAR(early.job->Summary().memory() - plain.job->Summary().memory(), 2 * kEarlySize, 4096);
  EXPECT_TRUE(early.job->Summary().early_weights());
  EXPECT_FALSE(plain.job->Summary().early_weights());
}

TEST_F(EarlyWeightsTest, WeightsAndGradientsPassWhileAllThatNeedsTheStateWaits) {
  StepAndHold();
  EXPECT_TRUE(early.Weights().value() == plain.Weights().value());
  for (const char* field : {"MASTER", "EXP_AVG", "EXP_AVG_SQ", "STATE"}) {
    EXPECT_WAITS(early.Pull(fmt::format("field: FIELD_{} pieces {{}}", field)));
  }
  EXPECT_WAITS(early.Push("field: FIELD_WEIGHT pieces {}", 2));
  const std::vector<std::byte> state(12 * size_t{kEarlySize});
  EXPECT_WAITS(early.Send(&Job::Push, "field: FIELD_STATE pieces {}", {state}));
  EXPECT_FAILS(early.Close(), kDeadlineExceeded, "the job's last updates");
  Both([](SmallJob& each) { ASSERT_OK(each.Gradient(5)); });
  // As the delayed update pulls: the slot has that gradient now.
  EXPECT_WAITS(early.Weights());
  ExpectTheSame();
}

TEST_F(EarlyWeightsTest, ACommitThatFindsTheStateUnwrittenWritesItFirst) {
  StepAndHold();
  Both([](SmallJob& each) {
    ASSERT_OK(each.Gradient(5));
    each.Commit(kClipped);
  });
  ExpectTheSame();
}

TEST_F(EarlyWeightsTest, ASkippedStepLeavesTheStateToBeWritten) {
  StepAndHold();
  Both([](SmallJob& each) {
    ASSERT_OK(each.Gradient(5, kExpecting));
    each.Commit(nullptr);
  });
  ExpectTheSame();
  ExpectPredicted(0, 0);
}

TEST_F(EarlyWeightsTest, TheNextGradientWaitsIfASumIsKept) {
  StepAndHold("pieces { sum: true }", /*pushes=*/2);
  EXPECT_TRUE(early.Weights().value() == plain.Weights().value());
  EXPECT_WAITS(early.Gradient(5, "pieces { sum: true }"));
  ExpectTheSame();
}

TEST_F(EarlyWeightsTest, ASnapshotHasTheStateOfItsOwnStep) {
  StepAndHold();
  const std::string saved = plain.Pull("field: FIELD_STATE pieces {}").value();
  Both([](SmallJob& each) {
    ASSERT_OK(each.Send(&SnapshotManager::Freeze, "version: 1 snapshot: 1 lease: 60"));
    ASSERT_OK(each.Gradient(5, kExpecting));
    each.Commit();
  });
  const std::string pull = "field: FIELD_STATE pieces {} snapshot: 1";
  EXPECT_FAILS(early.Pull(pull), kDeadlineExceeded, "chunk 0");
  early.Release();
  early.Drain();
  EXPECT_TRUE(early.Pull(pull).value() == saved);
  Both([](SmallJob& each) { ASSERT_OK(each.Send(&SnapshotManager::Thaw, "snapshot: 1")); });
  ExpectTheSame();
}

TEST_F(EarlyWeightsTest, ADeltaPassesAndACallerWithoutItsBaseWaits) {
  const auto pull = [](SmallJob& each) {
    const uint64_t held = each.last_pull.editions().empty() ? 0 : each.last_pull.editions(0);
    return each.Pull(fmt::format("field: FIELD_WEIGHT pieces {{ delta: true held: {} }}", held));
  };
  Both([&](SmallJob& each) { ASSERT_OK(pull(each)); });
  StepAndHold();
  const uint64_t base = early.last_pull.editions(0);
  const std::string delta = pull(plain).value();
  EXPECT_LT(delta.size(), 2 * kEarlySize);
  EXPECT_TRUE(pull(early).value() == delta);
  EXPECT_WAITS(early.Weights());
  EXPECT_WAITS(early.Pull(fmt::format("field: FIELD_WEIGHT pieces {{ held: {} }}", base)));
  ExpectTheSame();
}

TEST_F(EarlyWeightsTest, ExpectedWeightsChangeNothingUntilTheirCommitUsesThem) {
  StepAndHold();
  Both([](SmallJob& each) { ASSERT_OK(each.Gradient(5, kExpecting)); });
  early.Release();
  early.Drain();
  ExpectTheSame();
  Both([](SmallJob& each) { each.Commit(); });
  ExpectTheSame();
  ExpectPredicted(1, 0);
}

TEST_F(EarlyWeightsTest, TheyAreComputedAgainForOtherOptionsOrAnotherCount) {
  PushExpecting(3);
  Both([](SmallJob& each) { each.Commit(kClipped); });
  ExpectTheSame();
  PushExpecting(5);
  Both([](SmallJob& each) {
    each.steps += 10;
    each.Commit();
  });
  ExpectTheSame();
  ExpectPredicted(0, 2);
}

TEST_F(EarlyWeightsTest, TheyAreForgottenAfterAnEditAnotherGradientOrASkip) {
  for (const char* push :
       {"field: FIELD_WEIGHT pieces {}", "field: FIELD_GRADIENT pieces { generation: 1 }",
        "field: FIELD_GRADIENT pieces { sum: true }"}) {
    PushExpecting(3);
    Both([&](SmallJob& each) {
      ASSERT_OK(each.Push(push, 7));
      each.Commit();
    });
    ExpectTheSame();
  }
  Both([](SmallJob& each) {
    ASSERT_OK(each.Gradient(2));
    each.Commit();
  });
  PushExpecting(3);
  Both([](SmallJob& each) {
    each.Commit(nullptr);
    ASSERT_OK(each.Gradient(5));
    each.Commit();
  });
  ExpectTheSame();
  ExpectPredicted(0, 0);
}

TEST_F(EarlyWeightsTest, ASumIsExpectedToHaveAsManyPartsAsTheLast) {
  const std::string part =
      fmt::format("pieces {{ sum: true expected: 1 }} expected {{ {} }}", kLikely);
  for (int step = 0; step < 3; ++step) {
    Both([&](SmallJob& each) {
      for (int i = 0; i < 3; ++i) ASSERT_OK(each.Gradient(step + i, part));
      each.Drain();
      each.Commit();
    });
  }
  ExpectTheSame();
  ExpectPredicted(2, 0);
}

TEST_F(EarlyWeightsTest, MalformedExpectationsAreRefused) {
  EXPECT_FAILS(early.Gradient(3, "pieces { expected: 1 }"), kInvalidArgument, "group 1 of 0");
  EXPECT_FAILS(early.Gradient(3, "pieces { expected: 1 } expected { beta1: 1 }"), kInvalidArgument,
               "betas");
  EXPECT_FAILS(early.Push("field: FIELD_WEIGHT " + kExpecting, 3), kInvalidArgument, "gradients");
  ExpectTheSame();
}

}  // namespace
}  // namespace farstep::server
