// Farstep's own client against a listener with small limits, or with a read-only token.

#include "server/transport/listener.h"

#include <atomic>
#include <fstream>
#include <future>
#include <latch>
#include <set>
#include <thread>

#include "client/cluster/server_client.h"
#include "client/transport/transport_selector.h"
#include "farstep/reader.h"
#include "farstep/v1/optimizer.pb.h"
#include "server/server.h"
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

// A real server with both tokens, and a job that has published one step.
class ReadTokenTest : public TransportTest, public Endpoint {
 protected:
  ReadTokenTest() {
    std::ofstream(full.token_file) << "the-token-for-everything";
    std::ofstream(reading.token_file) << "the-token-for-reading-it";
    listener = Listener::Start("127.0.0.1:0", *this, LoadSecrets(full, reading.token_file).value(),
                               {}, {.ucx = transport == Transport::kUcx})
                   .value();
    trainer = std::make_unique<Trainer>(Options(full));
    trainer->Add("w", Values(kSize, 1));
    EXPECT_OK(trainer->Step({{0, Values(kSize, 1)}}));
  }

  absl::Status Invoke(const Call& call) override {
    if (call.read_only) {
      const MutexLock lock(mutex);
      carriers[std::string(call.request.GetDescriptor()->name())] =
          call.transport_name.substr(0, 3);
    }
    return server.Invoke(call);
  }
  int Lanes() const override { return 1; }

  JobOptions Options(const Credentials& credentials) const {
    JobOptions options{
        .servers = {listener->address()}, .name = "run", .timeout = 60, .transport = transport};
    options.credentials = credentials;
    options.publish_every = 1;
    return options;
  }

  v1::DescribeReply Describe() {
    v1::DescribeReply reply;
    EXPECT_OK(server.Invoke({.request = v1::DescribeRequest(), .reply = reply}));
    return reply;
  }

  // By request, the start of the transport's name, for the read-only calls that reached the server.
  std::map<std::string, std::string> Carriers() {
    const MutexLock lock(mutex);
    return carriers;
  }

  static constexpr int64_t kSize = 5000;
  const Transport transport = Select(GetParam());
  const Scratch scratch;
  const Credentials full{scratch / "token"};
  const Credentials reading{scratch / "read token"};
  Server server{{.memory = 256 << 20, .threads = 1}};
  Mutex mutex;
  std::map<std::string, std::string> carriers ABSL_GUARDED_BY(mutex);
  std::unique_ptr<Listener> listener;
  std::unique_ptr<Trainer> trainer;
};
INSTANTIATE_TEST_SUITE_P(, ReadTokenTest, testing::Values(Wire::kGrpc, Wire::kShm, Wire::kUcxTcp),
                         [](const auto& info) { return NameOf(info.param); });

TEST_P(ReadTokenTest, EveryMethodButAReadersIsRefusedAndChangesNothing) {
  const std::set<std::string> allowed = {"Describe", "Follow", "Lease", "Connect", "Tether"};
  const Values state = trainer->ReadAll();
  const v1::DescribeReply before = Describe();
  // With the trainer's own stamp, so that nothing but the token stands in the way.
  v1::Stamp stamp;
  stamp.set_job(before.jobs(0).id());
  stamp.set_incarnation(before.incarnation());
  *stamp.mutable_epoch() = before.jobs(0).epoch();
  stamp.set_attempt(1);

  const auto way = client::MakeConnector(reading, transport).value()(listener->address());
  const auto& service = *v1::Stamp::descriptor()->file()->FindServiceByName("Optimizer");
  const auto make = [](const google::protobuf::Descriptor* type) {
    auto* factory = google::protobuf::MessageFactory::generated_factory();
    return std::unique_ptr<google::protobuf::Message>(factory->GetPrototype(type)->New());
  };
  for (int i = 0; i < service.method_count(); ++i) {
    const std::string name(service.method(i)->name());
    const auto request = make(service.method(i)->input_type());
    const auto reply = make(service.method(i)->output_type());
    if (const auto* field = request->GetDescriptor()->FindFieldByName("stamp")) {
      request->GetReflection()->MutableMessage(request.get(), field)->CopyFrom(stamp);
    }
    // Push and Pull go by the transport, and by gRPC too if they are oversized.
    for (const bool oversized : {false, true}) {
      const absl::Status status =
          way->Invoke({.request = *request,
                       .reply = *reply,
                       .deliver = [](const ByteSpans&) { return absl::OkStatus(); },
                       .deadline = Clock::now() + kPatience,
                       .oversized = oversized});
      if (allowed.contains(name)) {
        EXPECT_FALSE(absl::IsPermissionDenied(status) || absl::IsUnauthenticated(status)) << name;
      } else {
        EXPECT_FAILS(status, kPermissionDenied, "a copy of the server's --token-file") << name;
      }
    }
  }
  EXPECT_EQ(Carriers(),
            (std::map<std::string, std::string>{
                {"DescribeRequest", "grp"}, {"FollowRequest", "grp"}, {"LeaseRequest", "grp"}}));
  v1::JobSummary after = Describe().jobs(0);
  after.clear_readers();
  after.set_holders(before.jobs(0).holders());  // The trainer's Hold arrives when it will.
  EXPECT_EQ(after.DebugString(), before.jobs(0).DebugString());
  EXPECT_EQ(trainer->ReadAll(), state);
  EXPECT_OK(trainer->Step({{0, Values(kSize, 1)}}));
}

TEST_P(ReadTokenTest, AReaderReadsAndATrainerIsToldWhatItNeeds) {
  JobOptions options = Options(reading);
  for (const Resume resume : {Resume::kYes, Resume::kNo}) {
    options.resume = resume;
    EXPECT_FAILS(farstep::Job::Open(options), kPermissionDenied, "the token is read-only");
    options.name = "another";
  }
  const auto reader = Reader::Open({.servers = {listener->address()},
                                    .job = "run",
                                    .credentials = reading,
                                    .transport = transport,
                                    .timeout = 60})
                          .value();
  kernels::Array weights(Dtype::kBf16, kSize);
  for (int step = 2; step <= 3; ++step) {
    ASSERT_OK(trainer->Step({{0, Values(kSize, 1)}}));
    const auto snapshot = reader->Lease().value();
    ASSERT_OK(snapshot->Update({{{0, weights.data()}}}));
    EXPECT_EQ(snapshot->step(), step);
    EXPECT_EQ(weights.AllBits(), trainer->weight(0).AllBits());
  }
  const std::map<Wire, std::string> names = {
      {Wire::kGrpc, "grp"}, {Wire::kShm, "shm"}, {Wire::kUcxTcp, "ucx"}};
  EXPECT_EQ(Carriers()["PullRequest"], names.at(GetParam()));
  EXPECT_EQ(Describe().jobs_size(), 1);
}

}  // namespace
}  // namespace farstep::server
