// What every transport must do, between Farstep's own client and a listener.

#include <atomic>
#include <filesystem>
#include <future>
#include <latch>
#include <thread>

#include "client/cluster/server_client.h"
#include "client/transport/transport_selector.h"
#include "common/net/shm.h"
#include "common/net/ucx/session.h"
#include "common/protocol/error_detail.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/transport/listener.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep::server {
namespace {

using Bytes = std::vector<std::byte>;
using std::chrono::milliseconds;

// Only turns a hang into a failure.

Bytes Pattern(int64_t size, int64_t seed) {
  Bytes bytes(size);
  for (int64_t i = 0; i < size; ++i) bytes[i] = static_cast<std::byte>((i + seed) % 251);
  return bytes;
}

Bytes Joined(const ByteSpans& parts) {
  Bytes bytes(SizeOf(parts));
  EXPECT_OK(CopyExactly(parts, bytes));
  return bytes;
}

// A push's payload is Pattern(sequence, rank). A pull gets Pattern(version, snapshot).
absl::Status Echo(const Call& call) {
  if (const auto* push = dynamic_cast<const v1::PushRequest*>(&call.request)) {
    const bool same = Joined(call.payload) == Pattern(push->sequence(), push->rank());
    return same ? absl::OkStatus() : absl::DataLossError("other bytes have come");
  }
  const auto* pull = dynamic_cast<const v1::PullRequest*>(&call.request);
  if (pull == nullptr) return absl::OkStatus();
  for (const v1::Piece& piece : pull->pieces()) {
    static_cast<v1::PullReply&>(call.reply).add_editions(piece.held());
  }
  const Bytes bytes = Pattern(pull->version(), pull->snapshot());
  const std::span<const std::byte> all(bytes);
  return call.deliver({all.first(all.size() / 3), all.subspan(all.size() / 3)});
}

absl::Status Push(
    Endpoint& way, int64_t size, int seed = 0, Clock::duration timeout = kPatience,
    const std::function<bool()>& cancelled = [] { return false; }) {
  v1::PushRequest request;
  request.set_sequence(size);
  request.set_rank(seed);
  v1::PushReply reply;
  const Bytes bytes = Pattern(size, seed);
  const std::span<const std::byte> all(bytes);
  return way.Invoke({.request = request,
                     .reply = reply,
                     .payload = {all.first(size / 2), all.subspan(size / 2)},
                     .deadline = Clock::now() + timeout,
                     .cancelled = cancelled});
}

void ExpectPull(Endpoint& way, int64_t size, int seed = 0, int pieces = 0) {
  v1::PullRequest request;
  request.set_version(size);
  request.set_snapshot(seed);
  for (int i = 0; i < pieces; ++i) request.add_pieces()->set_held(~uint64_t{0} - i);
  v1::PullReply reply;
  Bytes pulled;
  const auto deliver = [&](const ByteSpans& parts) {
    EXPECT_EQ(reply.editions_size(), pieces);
    pulled = Joined(parts);
    return absl::OkStatus();
  };
  ASSERT_OK(way.Invoke({.request = request,
                        .reply = reply,
                        .deliver = deliver,
                        .deadline = Clock::now() + kPatience}));
  EXPECT_TRUE(pulled == Pattern(size, seed)) << size;
  for (int i = 0; i < pieces; ++i) ASSERT_EQ(reply.editions(i), ~uint64_t{0} - i);
}

class Served : public Endpoint {
 protected:
  absl::Status Invoke(const Call& call) override {
    carried_by_grpc = call.transport_name == "grpc";
    return answer(call);
  }
  int Lanes() const override { return 1; }

  void Listen(Offer offer, const std::string& address = "127.0.0.1:0", TrafficLimits limits = {}) {
    listener = Listener::Start(address, *this, {}, limits, offer).value();
  }

  std::shared_ptr<Endpoint> Connect(Transport transport) const {
    return client::MakeConnector({}, transport).value()(listener->address());
  }

  std::function<absl::Status(const Call&)> answer = Echo;
  std::atomic<bool> carried_by_grpc = false;
  std::unique_ptr<Listener> listener;  // Last, since its calls use the rest.
};

class ConformanceTest : public TransportTest, public Served {
 protected:
  ConformanceTest() {
    Listen(offer);
    way = Connect(transport);
  }

  // Makes calls wait until they are cancelled, or else as long as they may.
  void Stall() {
    answer = [this](const Call& call) {
      arrived.count_down();
      while (!call.cancelled() && Clock::now() < call.deadline) {
        std::this_thread::sleep_for(milliseconds(1));
      }
      ended.count_down();
      return call.cancelled() ? absl::CancelledError() : absl::DeadlineExceededError("timed out!");
    };
  }

  const Transport transport = Select(GetParam());
  const Offer offer{.ucx = transport == Transport::kUcx};
  std::latch arrived{1};
  std::latch ended{1};
  std::shared_ptr<Endpoint> way;

  void TearDown() override { listener.reset(); }
};
INSTANTIATE_TEST_SUITE_P(, ConformanceTest, testing::ValuesIn(kWires.begin() + 1, kWires.end()),
                         [](const auto& info) { return NameOf(info.param); });

TEST_P(ConformanceTest, AnErrorsDetailArrivesWhateverItsWords) {
  v1::ErrorDetail detail;
  detail.set_reason(v1::REASON_MOVED);
  detail.add_servers("a:1");
  const absl::Status refusal = WithDetail(absl::NotFoundError("elsewhere"), detail);
  answer = [refusal](const Call& call) {
    return call.request.GetDescriptor() == v1::PushRequest::descriptor() ? refusal : Echo(call);
  };
  EXPECT_EQ(Push(*way, 1), refusal);
}

TEST_P(ConformanceTest, FramesOfEverySizeArriveWholeByTheTransportThatWasAskedFor) {
  for (const int64_t size : {0, 1, 63, 8193, 65537, 2 << 20, 4 << 20}) {
    EXPECT_OK(Push(*way, size));
    ExpectPull(*way, size);
    EXPECT_EQ(carried_by_grpc, transport == Transport::kGrpc);
  }
  ExpectPull(*way, 1000, 0, kMaxPiecesPerFrame);
}

TEST_P(ConformanceTest, CallsSideBySideKeepTheirOwnBytes) {
  std::vector<std::jthread> threads(8);
  for (int i = 0; i < std::ssize(threads); ++i) {
    threads[i] = std::jthread([&, i] {
      for (int round = 0; round < 5; ++round) {
        EXPECT_OK(Push(*way, 100'000 * i + round, i));
        ExpectPull(*way, 90'000 * i + round, i, 300 * i);
      }
    });
  }
}

TEST_P(ConformanceTest, ACallThatWaitsHoldsUpNoOther) {
  answer = [this](const Call& call) {
    if (SizeOf(call.payload) == 7) {
      arrived.count_down();
      ended.wait();
    }
    return Echo(call);
  };
  auto waiting = std::async(std::launch::async, [&] { return Push(*way, 7); });
  arrived.wait();
  ExpectPull(*way, 1 << 20);
  ended.count_down();
  EXPECT_OK(waiting.get());
}

TEST_P(ConformanceTest, ARefusalKeepsItsCodeAndText) {
  answer = [](const Call&) { return absl::AbortedError("fenced: ünïcode"); };
  EXPECT_FAILS(Push(*way, 1 << 20), kAborted, "fenced: ünïcode");
  answer = Echo;
  EXPECT_OK(Push(*way, 1 << 20));
}

TEST_P(ConformanceTest, ACancellationEndsTheCallOnBothSidesAndTheNextOneWorks) {
  Stall();
  EXPECT_FAILS(Push(*way, 1000, 0, std::chrono::hours(1), [&] { return arrived.try_wait(); }),
               kCancelled, "");
  ended.wait();
  answer = Echo;
  EXPECT_OK(Push(*way, 1000));
}

TEST_P(ConformanceTest, ADeadlineReachesTheServer) {
  EXPECT_OK(Push(*way, 1));
  Stall();
  EXPECT_FAILS(Push(*way, 1000, 0, milliseconds(700)), kDeadlineExceeded, "");
  ended.wait();
}

TEST_P(ConformanceTest, AServerThatGoesEndsItsCallsAndItsSuccessorIsFound) {
  Stall();
  auto waiting = std::async(std::launch::async, [&] { return Push(*way, 1000); });
  arrived.wait();
  const std::string address = listener->address();
  listener.reset();
  const absl::Status status = waiting.get();
  EXPECT_TRUE(absl::IsUnavailable(status) || absl::IsCancelled(status)) << status;
  answer = Echo;
  Listen(offer, address);
  v1::PushReply reply;
  EXPECT_OK(client::ServerClient(address, way)
                .Invoke({.request = v1::PushRequest(),
                         .reply = reply,
                         .deadline = Clock::now() + kPatience}));
  EXPECT_EQ(carried_by_grpc, transport == Transport::kGrpc);
}

class GrpcAdmissionTest : public testing::Test, public Served {
 protected:
  v1::ConnectReply Ask(v1::Transport transport, const std::string& address = "") {
    v1::ConnectRequest request;
    request.set_transport(transport);
    request.set_address(address);
    v1::ConnectReply reply;
    EXPECT_OK(Connect(Transport::kGrpc)->Invoke({.request = request, .reply = reply}));
    return reply;
  }
};

TEST_F(GrpcAdmissionTest, AutoTakesSharedMemoryOrElseGrpcAndNeverUcx) {
  Select(Wire::kUcxTcp);
  for (const bool shm : {true, false}) {
    Listen({.shm = shm, .ucx = true});
    EXPECT_OK(Push(*Connect(Transport::kAuto), 1000));
    EXPECT_EQ(carried_by_grpc, !shm);
  }
}

TEST_F(GrpcAdmissionTest, ATransportThatIsNotOfferedIsAnErrorThatSaysWhy) {
  Listen({.shm = false});
  EXPECT_FAILS(Push(*Connect(Transport::kShm), 1), kFailedPrecondition, "--no-shm");
  EXPECT_FAILS(Push(*Connect(Transport::kUcx), 1), kFailedPrecondition, "without --ucx");
}

TEST_F(GrpcAdmissionTest, ALaneNeedsAnUnusedKeyAndTheServerItsProof) {
  Listen({});
  const auto connect = [](const v1::ConnectReply& offer) {
    return ShmLane::Connect(offer.address(), offer.key(), offer.proof(), absl::OkStatus).status();
  };
  v1::ConnectReply offer = Ask(v1::TRANSPORT_SHM);
  EXPECT_OK(connect(offer));
  EXPECT_FAILS(connect(offer), kUnavailable, "closed");
  offer = Ask(v1::TRANSPORT_SHM);
  (*offer.mutable_proof())[0] ^= 1;
  EXPECT_FAILS(connect(offer), kUnavailable, "not the server's");
  offer.set_address("farstep-nobody");
  EXPECT_FAILS(connect(offer), kUnavailable, "another host");
}

TEST_F(GrpcAdmissionTest, AUcxMessageWithoutTheKeyIsDropped) {
  Select(Wire::kUcxTcp);
  Listen({.ucx = true});
  const auto context = ucx::Context::Open(/*loopback=*/true).value();
  for (const bool right : {false, true}) {
    std::promise<void> answered;
    const auto session = context->NewSession([&](const auto&) { answered.set_value(); }).value();
    v1::ConnectReply offer = Ask(v1::TRANSPORT_UCX, session->address());
    if (!right) (*offer.mutable_key())[0] ^= 1;
    ASSERT_OK(session->Join(offer.address(), offer.key()));
    v1::Envelope envelope;
    envelope.mutable_push();
    envelope.set_timeout(60);
    ASSERT_OK(session->Send(1, envelope.SerializeAsString(), {}, absl::OkStatus, nullptr));
    ASSERT_OK(session->Flush(absl::OkStatus));
    const auto outcome = answered.get_future().wait_for(right ? kPatience : milliseconds(200));
    EXPECT_EQ(outcome == std::future_status::ready, right);
  }
}

TEST_F(GrpcAdmissionTest, AUcxClientThatLeavesAtAnyStageOfConnectingHarmsNobody) {
  Select(Wire::kUcxTcp);
  Listen({.ucx = true});
  const auto context = ucx::Context::Open(/*loopback=*/true).value();
  for (int stage = 0; stage < 3; ++stage) {
    const auto session = context->NewSession([](const auto&) {}).value();
    const v1::ConnectReply offer = Ask(v1::TRANSPORT_UCX, session->address());
    if (stage > 0) {
      ASSERT_OK(session->Join(offer.address(), offer.key()));
    }
    if (stage > 1) {
      ASSERT_OK(session->Flush(absl::OkStatus));
    }
  }
  EXPECT_OK(Push(*Connect(Transport::kUcx), 1000));
}

TEST_F(GrpcAdmissionTest, UcxSessionsShareTheirThreadsOnBothEnds) {
  Select(Wire::kUcxTcp);
  Listen({.ucx = true});
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const Connector connect = client::MakeConnector({}, Transport::kUcx).value();
  std::vector<std::shared_ptr<Endpoint>> ways;
  const auto open = [&](size_t count) {
    while (count-- > 0) EXPECT_OK(Push(*ways.emplace_back(connect(listener->address())), 1000));
  };
  open(std::min(std::thread::hardware_concurrency(), 64U));
  const auto before = threads();
  open(16);
  // gRPC starts and ends a few of its own.
  if (std::thread::hardware_concurrency() <= 64) {
    EXPECT_LT(threads(), before + 8);
  }
  for (const auto& way : ways) ExpectPull(*way, 1 << 20);
}

TEST_F(GrpcAdmissionTest, UcxFramesWaitForTheirShareOfTheTraffic) {
  Select(Wire::kUcxTcp);
  Listen({.ucx = true}, "127.0.0.1:0", {.bytes = 4 * kMaxPayloadBytes});
  std::atomic<int> inside = 0;
  answer = [&](const Call& call) {
    EXPECT_EQ(++inside, 1);
    std::this_thread::sleep_for(milliseconds(5));
    --inside;
    return Echo(call);
  };
  const auto way = Connect(Transport::kUcx);
  std::vector<std::jthread> threads(6);
  for (std::jthread& thread : threads)
    thread = std::jthread([&] { EXPECT_OK(Push(*way, 1 << 20)); });
}

}  // namespace
}  // namespace farstep::server
