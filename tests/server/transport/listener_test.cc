// Farstep's own client against a listener with small limits.

#include "server/transport/listener.h"

#include <atomic>
#include <future>
#include <latch>
#include <thread>

#include "client/cluster/server_client.h"
#include "client/transport/transport_selector.h"
#include "farstep/v1/optimizer.pb.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep::server {
namespace {

// Only turns a hang into a failure.

class GrpcListenerTest : public testing::Test, public Endpoint {
 protected:
  absl::Status Invoke(const Call& call) override { return answer(call); }
  int Lanes() const override { return 1; }

  void Listen(const TrafficLimits& limits) {
    listener = Listener::Start("127.0.0.1:0", *this, {}, limits).value();
  }

  std::shared_ptr<Endpoint> Connect() const {
    return client::MakeConnector({}).value()(listener->address());
  }

  template <typename Way>
  static absl::Status Push(Way& way, uint64_t job, int64_t bytes = 2 << 20,
                           Clock::duration timeout = kPatience) {
    v1::PushRequest request;
    request.mutable_stamp()->set_job(job);
    v1::PushReply reply;
    const std::vector<std::byte> payload(bytes);
    return way.Invoke({.request = request,
                       .reply = reply,
                       .payload = {payload},
                       .deadline = Clock::now() + timeout});
  }

  // Makes one call of job 1 block until the test opens the way.
  std::future<absl::Status> Occupy() {
    answer = [this](const Call&) {
      if (answered++ == 0) {
        occupied.count_down();
        opened.wait();
      }
      return absl::OkStatus();
    };
    auto call = std::async(std::launch::async, [this] { return Push(*Connect(), 1, 4 << 20); });
    occupied.wait();
    return call;
  }

  std::function<absl::Status(const Call&)> answer;
  std::atomic<int> answered = 0;
  std::latch occupied{1};
  std::latch opened{1};
  std::unique_ptr<Listener> listener;  // Last, since its calls use the rest.
};

TEST_F(GrpcListenerTest, AfterARefusalTheClientWaitsForItsTurnWhileAnotherJobPasses) {
  Listen({.bytes = 4 * kMaxPayloadBytes});
  auto first = Occupy();
  const auto connection = Connect();
  EXPECT_FAILS(Push(*connection, 1), kUnavailable, "in flight");
  EXPECT_FAILS(Push(*connection, 1, 2 << 20, std::chrono::milliseconds(200)), kDeadlineExceeded,
               "");
  auto waiting = std::async(std::launch::async, [&] { return Push(*connection, 1); });
  EXPECT_OK(Push(*connection, 2));
  EXPECT_EQ(answered, 2);
  opened.count_down();
  EXPECT_OK(first.get());
  EXPECT_OK(waiting.get());
}

TEST_F(GrpcListenerTest, CallsBeyondAJobsShareAreRefused) {
  Listen({.calls = 2});
  auto first = Occupy();
  EXPECT_FAILS(Push(*Connect(), 1), kUnavailable, "share of 2");
  opened.count_down();
  EXPECT_OK(first.get());
}

TEST_F(GrpcListenerTest, ManyRanksGetThroughANarrowShareOneAtATime) {
  constexpr int kRanks = 16;
  constexpr int kFrames = 20;
  Listen({.bytes = kMaxPayloadBytes});
  auto first = Occupy();
  std::deque<client::ServerClient> clients;
  for (int rank = 0; rank < kRanks; ++rank) {
    const auto connection = Connect();
    EXPECT_FAILS(Push(*connection, 1), kUnavailable, kBusy);
    clients.emplace_back(listener->address(), connection);
  }
  std::vector<std::jthread> ranks;
  ranks.reserve(kRanks);
  for (client::ServerClient& client : clients) {
    ranks.emplace_back([&client] {
      for (int i = 0; i < kFrames; ++i) EXPECT_OK(Push(client, 1));
    });
  }
  opened.count_down();
  ranks.clear();
  EXPECT_OK(first.get());
  EXPECT_EQ(answered, 1 + kRanks * kFrames);
}

TEST_F(GrpcListenerTest, AMessageThatOutgrowsTheBuffersIsCutOffAndMayBeSentAgain) {
  answer = [](const Call&) { return absl::OkStatus(); };
  Listen({.receive_buffer_bytes = 16 << 20});
  EXPECT_FAILS(Push(*Connect(), 1, 256 << 20), kUnavailable, "receive buffers are full");
  client::ServerClient client(listener->address(), Connect());
  EXPECT_OK(Push(client, 2));
}

TEST_F(GrpcListenerTest, DestructionEndsRunningAndWaitingCalls) {
  answer = [this](const Call& call) {
    occupied.count_down();
    while (!call.cancelled()) std::this_thread::sleep_for(kPollInterval);
    return absl::CancelledError();
  };
  Listen({.waiting_calls = 2, .bytes = kMaxPayloadBytes});
  const auto connection = Connect();
  const auto push = [&] { return Push(*connection, 1); };
  auto running = std::async(std::launch::async, push);
  occupied.wait();
  EXPECT_FAILS(push(), kUnavailable, "in flight");
  // There is room for one, so once either of these has been refused the other is waiting.
  std::array asking = {std::async(std::launch::async, push), std::async(std::launch::async, push)};
  size_t refused = 0;
  while (asking[refused].wait_for(kPollInterval) != std::future_status::ready) refused ^= 1;
  EXPECT_FAILS(asking[refused].get(), kUnavailable, "waiting");
  listener.reset();
  EXPECT_FALSE(running.get().ok());
  EXPECT_FALSE(asking[refused ^ 1].get().ok());
}

}  // namespace
}  // namespace farstep::server
