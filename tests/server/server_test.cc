// The server's answers to requests that no well-behaved client sends.

#include "server/server.h"

#include <future>

#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "common/protocol/layout.h"
#include "common/protocol/limits.h"
#include "tests/messages.h"
#include "tests/statuses.h"

namespace farstep::server {
namespace {

constexpr const char* kCreateRequest = "name: 'run' keep: true ranks: 2 servers: ['a:1', 'b:1']";
constexpr const char* kGradient = "field: FIELD_GRADIENT pieces {}";

using Cases = std::vector<std::pair<std::string, std::string>>;  // A request and its refusal.

// The first of a job's two servers. It holds tensor 0, of four elements, and five of the six chunks
// of tensor 1. Every test ends by checking that the job still takes a first step from there.
class ServerTest : public testing::Test {
 protected:
  void SetUp() override {
    stamp = FromText<v1::Stamp>("job: 7 epoch { number: 1 }");
    stamp.set_incarnation(Describe().incarnation());
    ASSERT_OK(Create(kCreateRequest));
    ASSERT_OK(Register(
        "revision: 1 tensors { name: 'w' shape: 4 dtype: DTYPE_FP32 placement: 0 } "
        "tensors { name: 'big' shape: [6, 262144] dtype: DTYPE_BF16 placement: [0,0,0,0,0,1] }"));
    stamp_before_ = stamp;
    memory_before_ = Describe().memory_used();
  }

  void TearDown() override {
    stamp = stamp_before_;
    const v1::DescribeReply description = Describe();
    EXPECT_EQ(description.memory_used(), memory_before_);
    ASSERT_EQ(description.jobs_size(), 1);
    EXPECT_EQ(description.jobs(0).tensors(), 2);
    ASSERT_OK(Push(kGradient, {2, 4, -2, 0}));
    ASSERT_OK(Seal("frames: [1, 0] tensors: 0"));
    ASSERT_OK((Send<v1::CommitRequest, v1::CommitReply>(
        "record { groups { beta1: 0.5 eps: 1 grad_scale: 1 } tensors: 0 tensor_groups: 0 "
        "progress { loss_scale: 1 tensor_steps: [1, 0] } }")));
    EXPECT_EQ(Pull("version: 1 field: FIELD_EXP_AVG pieces {}").value(),
              (std::vector<float>{1, 2, -1, 0}));
    EXPECT_EQ(Pull("version: 1 field: FIELD_MASTER pieces {}").value(), std::vector<float>(4));
  }

  template <typename Request, typename Reply>
  absl::Status Send(const std::string& text, const std::function<void(Call&)>& adjust = nullptr) {
    auto request = FromText<Request>(text);
    *request.mutable_stamp() = stamp;
    Reply reply;
    Call call{.request = request, .reply = reply};
    if (adjust) adjust(call);
    return server.Invoke(call);
  }

  v1::DescribeReply Describe() {
    v1::DescribeReply reply;
    EXPECT_OK(server.Invoke({.request = v1::DescribeRequest(), .reply = reply}));
    return reply;
  }

  absl::Status Create(const std::string& text) {
    return Send<v1::CreateRequest, v1::CreateReply>(text);
  }
  absl::Status Register(const std::string& text) {
    return Send<v1::RegisterRequest, v1::RegisterReply>(text);
  }
  absl::Status Seal(const std::string& text) { return Send<v1::SealRequest, v1::SealReply>(text); }
  absl::Status Meet(const std::string& text, const std::function<void(Call&)>& adjust = nullptr) {
    return Send<v1::MeetRequest, v1::MeetReply>(text, adjust);
  }

  absl::Status Push(const std::string& text, const std::vector<float>& values = {9, 9, 9, 9}) {
    return Send<v1::PushRequest, v1::PushReply>(
        text, [&](Call& call) { call.payload = {std::as_bytes(std::span(values))}; });
  }

  absl::StatusOr<std::vector<float>> Pull(const std::string& text) {
    std::vector<float> values;
    const auto deliver = [&](const ByteSpans& payload) {
      values.resize(SizeOf(payload) / 4);
      PartReader(payload).CopyTo(values.data(), 4 * std::ssize(values));
      return absl::OkStatus();
    };
    FARSTEP_RETURN_IF_ERROR(
        (Send<v1::PullRequest, v1::PullReply>(text, [&](Call& call) { call.deliver = deliver; })));
    return values;
  }

  // Its 17.5 MiB of tensor 1 fit, but not the 2.5 MiB more that summing it takes.
  Server server{{.memory = 19 << 20, .threads = 2}};
  v1::Stamp stamp;

 private:
  v1::Stamp stamp_before_;
  int64_t memory_before_ = 0;
};

std::string Repeat(const std::string& text, int times) {
  std::string repeated;
  for (int i = 0; i < times; ++i) repeated += text;
  return repeated;
}

TEST_F(ServerTest, ALateCreateDoesNotBringASuccessorBack) {
  const std::string successor = std::string(kCreateRequest) +
                                " move { from { job: 7 servers: 'a:1' incarnations: 1 }"
                                "        to { job: 8 servers: 'a:1' incarnations: 1 } }";
  stamp.set_job(8);
  ASSERT_OK(Create(successor));
  ASSERT_OK(Create(successor));
  ASSERT_OK((Send<v1::RemoveRequest, v1::RemoveReply>("")));
  EXPECT_FAILS(Create(successor), kNotFound, "is gone");
}

TEST_F(ServerTest, RefusesMalformedJobs) {
  stamp.set_job(8);
  for (const auto& [request, refusal] :
       Cases{{"ranks: 1 servers: 'a:1'", "name"},
             {"ranks: 1 servers: 'a:1' name: '" + Repeat("x", kMaxNameBytes + 1) + "'", "512"},
             {"name: 'x' servers: 'a:1'", "ranks, not 0"},
             {"name: 'x' servers: 'a:1' ranks: 4294967295", "ranks, not 4294967295"},
             {"name: 'x' ranks: 1", "servers"},
             {"name: 'x' ranks: 1 servers: 'a:1' server: 1", "this one among them"},
             {"name: 'x' ranks: 1" + Repeat(" servers: 'a:1'", kMaxServers + 1), "1024 servers"}}) {
    EXPECT_FAILS(Create(request), kInvalidArgument, refusal);
  }
  EXPECT_FAILS(Create(kCreateRequest), kAlreadyExists, "'run'");
  stamp.set_job(0);
  EXPECT_FAILS(Create(kCreateRequest), kInvalidArgument, "an id");
}

TEST_F(ServerTest, ARepeatedCreateOrRegisterChangesNothing) {
  EXPECT_OK(Create(kCreateRequest));
  EXPECT_OK(Register("revision: 1"));
}

TEST_F(ServerTest, RefusesMalformedTensorsTogetherWithTheirValidNeighbours) {
  const std::string valid = "revision: 2 first: 2 tensors { name: 'v' dtype: 1 placement: 0 } ";
  for (const auto& [tensor, refusal] :
       Cases{{"name: 'w' dtype: 1 placement: 0", "two tensors are named 'w'"},
             {"name: 'x' dtype: 9 placement: 0", "unknown dtype 9"},
             {"name: 'x' dtype: 1 rule: 99 placement: 0", "tensor 'x': update rule 99 is unknown"},
             {"name: 'x' dtype: 1 shape: -1", "shape"},
             {"name: 'x' dtype: 1 shape: 262145 placement: 0", "each of its 2 chunks"},
             {"name: 'x' dtype: 1 placement: 2", "one of 2 servers"}}) {
    EXPECT_FAILS(Register(fmt::format("{} tensors {{ {} }}", valid, tensor)), kInvalidArgument,
                 refusal);
  }
  EXPECT_FAILS(Register("revision: 2 first: 3"), kFailedPrecondition, "cannot follow 2 tensors");
  EXPECT_FAILS(Register("revision: 2 first: 2" + Repeat(" tensors {}", kMaxTensors)),
               kInvalidArgument, "at most 262144 tensors");
}

TEST_F(ServerTest, RefusesTensorsAndSumsBeyondItsMemory) {
  EXPECT_FAILS(
      Register("revision: 2 first: 2 tensors { name: 'x' dtype: 1 shape: 262144 placement: 0 }"),
      kResourceExhausted, "free");
  EXPECT_FAILS(Push("field: FIELD_GRADIENT pieces { tensor: 1 sum: true }",
                    std::vector<float>(kChunkElements / 2)),
               kResourceExhausted, "summing gradients");
}

TEST_F(ServerTest, RefusesMalformedFramesInBothDirections) {
  const std::string master = "field: FIELD_MASTER ";
  std::string five_chunks = master;
  for (int i = 0; i < 5; ++i) five_chunks += fmt::format("pieces {{ tensor: 1 chunk: {} }}", i);
  for (const auto& [frame, refusal] :
       Cases{{"pieces {}", "no field 0"},
             {"field: 99 pieces {}", "no field 99"},
             {master, "pieces, not 0"},
             {master + Repeat("pieces {}", kMaxPiecesPerFrame + 1), "pieces, not 4097"},
             {master + "pieces {} pieces { tensor: 2 }", "no tensor 2"},
             {master + "pieces { chunk: 4294967295 }", "not on this server"},
             {master + "pieces { tensor: 1 chunk: 5 }", "chunk 5 of tensor 'big' is not on"},
             {master + "pieces {} pieces {}", "twice"},
             {master + "pieces { region { offset: 1 run: 4 count: 1 } }", "do not fit"},
             {master + "pieces { region { offset: -1 run: 4 count: 1 } }", "do not fit"},
             {master + "pieces { region { run: 2 stride: 1 count: 2 } }", "overlap"},
             {master + "pieces { tensor: 1 chunk: 1 region { run: 4 count: 1 } }", "misses"},
             {master + "pieces { coding: 7 }", "no coding 7"},
             {master + "pieces { coding: CODING_INT8 }", "only gradients can be quantized"},
             {five_chunks, "may carry 4194304 bytes"}}) {
    EXPECT_FAILS(Push(frame), kInvalidArgument, refusal);
    EXPECT_FAILS(Pull(frame), kInvalidArgument, refusal);
  }
  EXPECT_FAILS(Pull(kGradient), kInvalidArgument, "gradients cannot be pulled");
}

TEST_F(ServerTest, RefusesAPayloadOfTheWrongSize) {
  for (const int size : {0, 3, 5}) {
    EXPECT_FAILS(Push("field: FIELD_MASTER pieces {}", std::vector<float>(size, 9)),
                 kInvalidArgument, "take 16 bytes");
    EXPECT_FAILS(
        Push("field: FIELD_GRADIENT pieces { coding: CODING_INT4 }", std::vector<float>(size, 9)),
        kInvalidArgument, "take 18 bytes");
  }
}

TEST_F(ServerTest, RefusesAGradientTwiceUnlessItIsARepeatOrASum) {
  ASSERT_OK(Push(kGradient, {2, 4, -2, 0}));
  EXPECT_OK(Push(kGradient));
  EXPECT_FAILS(Push(std::string(kGradient) + " rank: 1"), kInvalidArgument, "'w' overlap");
}

TEST_F(ServerTest, RefusesToSealWhatItDoesNotHold) {
  EXPECT_FAILS(Seal("frames: [0, 0] tensors: 2"), kInvalidArgument, "no tensor 2");
  EXPECT_FAILS(Seal("frames: [0, 0] tensors: 0"), kFailedPrecondition, "tensor 'w'");
}

TEST_F(ServerTest, RefusesRanksThatTheJobDoesNotHave) {
  EXPECT_FAILS(Push(std::string(kGradient) + " rank: 2"), kInvalidArgument, "no rank 2");
  EXPECT_FAILS(Meet("rank: 2"), kInvalidArgument, "no rank 2");
  EXPECT_FAILS((Send<v1::HoldRequest, v1::HoldReply>("rank: 2")), kInvalidArgument, "no rank 2");
  EXPECT_FAILS((Send<v1::LeaveRequest, v1::LeaveReply>("rank: 2")), kInvalidArgument, "no rank 2");
  stamp.mutable_epoch()->set_number(2);
  EXPECT_FAILS((Send<v1::AttachRequest, v1::AttachReply>("")), kInvalidArgument, "ranks, not 0");
}

TEST_F(ServerTest, RefusesStampsOfOtherJobsIncarnationsEpochsAndAttempts) {
  stamp.set_attempt(1);
  EXPECT_FAILS(Push(kGradient), kFailedPrecondition, "at attempt 0");
  stamp.mutable_epoch()->set_number(2);
  EXPECT_FAILS(Push(kGradient), kFailedPrecondition, "has not attached");
  stamp.mutable_epoch()->set_number(0);
  EXPECT_FAILS(Push(kGradient), kAborted, "fenced");
  stamp.set_job(8);
  EXPECT_FAILS(Push(kGradient), kNotFound, "no job");
  stamp.set_incarnation(stamp.incarnation() + 1);
  EXPECT_FAILS(Push(kGradient), kNotFound, "restarted");
  EXPECT_EQ(ReasonOf(Push(kGradient)), v1::REASON_RESTARTED);
}

TEST_F(ServerTest, AWaitEndsAtItsDeadlineOrOnCancellation) {
  EXPECT_FAILS(Meet("", [](Call& call) { call.deadline = Clock::now(); }), kDeadlineExceeded,
               "waiting for rank 1");
  EXPECT_FAILS(Meet("", [](Call& call) { call.cancelled = [] { return true; }; }), kCancelled, "");
}

TEST_F(ServerTest, RemovingAJobEndsTheCallsThatWaitInIt) {
  stamp.set_job(8);
  ASSERT_OK(Create("name: 'other' ranks: 2 servers: 'a:1'"));
  std::promise<void> waiting;
  std::once_flag once;
  const auto report_waiting = [&] {
    std::call_once(once, [&] { waiting.set_value(); });
    return false;
  };
  auto barrier = std::async(std::launch::async, [&] {
    return Meet("", [&](Call& call) { call.cancelled = report_waiting; });
  });
  waiting.get_future().wait();
  EXPECT_OK((Send<v1::RemoveRequest, v1::RemoveReply>("")));
  EXPECT_FAILS(barrier.get(), kNotFound, "it was removed");
  EXPECT_OK((Send<v1::RemoveRequest, v1::RemoveReply>("")));
}

}  // namespace
}  // namespace farstep::server
