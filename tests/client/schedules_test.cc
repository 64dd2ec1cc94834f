// The real client and servers behind a simulated network that loses, repeats, delays and reorders
// messages, and kills the trainer anywhere. The oracle is a run without faults, bit for bit.
//
// $FARSTEP_SCHEDULES is their number and $FARSTEP_FIRST_SCHEDULE the first seed. A seed fixes each
// link's faults. How far the other links have come at a kill still depends on the threads.

#include <array>
#include <atomic>
#include <cstdlib>
#include <random>
#include <set>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "server/server.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

constexpr int kServers = 3;
constexpr int kTensors = 2;
constexpr int kSteps = 4;

enum Mishap : uint8_t { kLostRequest, kLostReply, kRepeat, kDelay, kEcho, kKill, kMishaps };

int FromEnvironment(const char* name, int otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets it.
  return value == nullptr ? otherwise : std::stoi(value);
}

// The way to one server. It outlives trainers, and so do the messages that it holds back.
class Route {
 public:
  void Reseed(uint64_t seed, int percent) {
    const MutexLock lock(mutex_);
    random_.seed(seed);
    percent_ = percent;
    held_.clear();
  }

  absl::Status Carry(const Call& call, std::atomic<bool>& dead) {
    const MutexLock lock(mutex_);
    while (!held_.empty() && random_() % 4 == 0) {
      std::swap(held_[random_() % held_.size()], held_.back());
      Deliver(held_.back());
      held_.pop_back();
    }
    if (std::cmp_greater_equal(random_() % 100, percent_)) return server_.Invoke(call);
    const auto mishap = static_cast<Mishap>(random_() % kMishaps);
    ++fired[mishap];
    // A trainer's last message may arrive now, later or never.
    const uint64_t fate = mishap == kKill ? random_() % kKill : uint64_t{mishap};
    if (mishap == kKill) dead = true;
    if (fate == kLostReply || fate == kRepeat) Deliver(Copy(call));
    if (fate == kDelay || fate == kEcho) held_.push_back(Copy(call));
    if (mishap == kRepeat || mishap == kEcho) return server_.Invoke(call);
    return absl::UnavailableError("the connection broke");
  }

  v1::DescribeReply Describe() {
    v1::DescribeReply described;
    EXPECT_OK(server_.Invoke({.request = v1::DescribeRequest(), .reply = described}));
    return described;
  }

  // Adds up what its jobs have made of their forecasts.
  void CountPredictions(server::JobStats& total) {
    for (const auto& [id, stats] : server_.Activities()) {
      total.predicted += stats.predicted;
      total.mispredicted += stats.mispredicted;
    }
  }

  // Adds to `trained` those that own the name and have taken a step.
  void RemoveJobs(std::set<uint64_t>& trained) {
    const v1::DescribeReply described = Describe();
    for (const v1::JobSummary& job : described.jobs()) {
      if (job.step() > 0 && !job.arriving()) trained.insert(job.id());
      v1::RemoveRequest request;
      request.mutable_stamp()->set_job(job.id());
      request.mutable_stamp()->set_incarnation(described.incarnation());
      v1::RemoveReply reply;
      ASSERT_OK(server_.Invoke({.request = request, .reply = reply}));
    }
  }

  std::array<int, kMishaps> fired{};

 private:
  struct Message {
    std::unique_ptr<google::protobuf::Message> request;
    std::unique_ptr<google::protobuf::Message> reply;
    std::vector<std::byte> payload;
  };

  static Message Copy(const Call& call) {
    Message message{std::unique_ptr<google::protobuf::Message>(call.request.New()),
                    std::unique_ptr<google::protobuf::Message>(call.reply.New())};
    message.request->CopyFrom(call.request);
    for (const auto& part : call.payload) {
      message.payload.insert(message.payload.end(), part.begin(), part.end());
    }
    return message;
  }

  void Deliver(const Message& message) {
    server_
        .Invoke({.request = *message.request,
                 .reply = *message.reply,
                 .payload = {message.payload},
                 .deliver = [](const ByteSpans&) { return absl::OkStatus(); }})
        .IgnoreError();
  }

  server::Server server_{
      {.memory = 64 << 20, .threads = 1, .available = [] { return int64_t{1} << 30; }}};
  Mutex mutex_;
  std::mt19937_64 random_ ABSL_GUARDED_BY(mutex_);
  int percent_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Message> held_ ABSL_GUARDED_BY(mutex_);
};

// One trainer's end of a route.
class Line final : public Endpoint {
 public:
  Line(Route& route, std::atomic<bool>& dead) : route_(route), dead_(dead) {}

  int Lanes() const override { return 1; }

  absl::Status Invoke(const Call& call) override {
    if (dead_) return absl::AbortedError("the trainer was killed");
    // A named job needs no holding.
    if (call.request.GetDescriptor() == v1::HoldRequest::descriptor()) return absl::OkStatus();
    return route_.Carry(call, dead_);
  }

 private:
  Route& route_;
  std::atomic<bool>& dead_;
};

// One trainer process, from its start to its death.
class Life {
 public:
  using Routes = std::array<Route, kServers>;

  ~Life() { dead = true; }

  absl::Status Start(Routes& routes, bool early_weights) {
    JobOptions options{.servers = {"0:1", "1:1"},
                       .name = "run",
                       .resume = Resume::kIfPresent,
                       .loss_scale = {.initial = 4, .dynamic = true, .window = 2},
                       .timeout = 60,
                       .early_weights = early_weights};
    options.connect = [this, &routes](const std::string& address) {
      return std::make_shared<Line>(routes.at(std::stoi(address)), dead);
    };
    FARSTEP_ASSIGN_OR_RETURN(job, Job::Open(std::move(options)));
    FARSTEP_RETURN_IF_ERROR(
        job->Add({{"a", {2}, Dtype::kFp32}, {"b", {2}, Dtype::kFp32}}).status());
    if (job->resumed_states().empty()) return job->AdoptEdits(BuffersOf(weights_)).Wait();
    done = std::stoi(job->resumed_states()[0]);
    return job->Pull(BuffersOf(weights_), /*guard=*/false).Wait();
  }

  // Two pushes are summed, so a frame that counts twice shows. The second step overflows, and
  // the third is not clipped.
  absl::Status Step(float poison = 0) {
    StepOptions options = Plain(/*max_grad_norm=*/done == 2 ? 0 : 1);
    options.state = std::to_string(done + 1);
    const std::array<Update, kTensors> updates = {{{0}, {1}}};
    job->ExpectCommit(updates, Plain());
    for (const float part : {1.0F, -0.25F}) {
      Tensors gradients = weights_;
      for (float& g : gradients) g = (g * part + poison) * static_cast<float>(job->loss_scale());
      if (done == 1) gradients.back() = INFINITY;
      FARSTEP_RETURN_IF_ERROR(job->Push(BuffersOf(gradients), /*sum=*/true).Wait());
    }
    FARSTEP_RETURN_IF_ERROR(job->Commit(updates, options).status());
    ++done;
    return job->Pull(BuffersOf(weights_), /*guard=*/false).Wait();
  }

  // To other servers, fewer and more, with the first one leaving and staying.
  absl::Status Move() {
    const std::array<std::vector<std::string>, kSteps> homes = {
        {{"1:1", "2:1"}, {"1:1"}, {"2:1", "0:1"}, {"0:1", "1:1", "2:1"}}};
    const absl::Status status = job->Move(homes.at(done - 1)).status();
    // A dead trainer's late Create may have taken the name on a server that the job had left.
    return absl::IsAlreadyExists(status) ? absl::OkStatus() : status;
  }

  absl::StatusOr<Values> ReadAll() {
    Values all(weights_.begin(), weights_.end());
    for (const State state : {State::kMaster, State::kExpAvg, State::kExpAvgSq}) {
      Tensors values{};
      FARSTEP_RETURN_IF_ERROR(job->Read(state, BuffersOf(values)).Wait());
      all.insert(all.end(), values.begin(), values.end());
    }
    all.push_back(job->loss_scale());
    all.push_back(static_cast<double>(job->progress().step));
    return all;
  }

  std::atomic<bool> dead = false;
  int done = 0;  // Skipped steps count too.
  std::unique_ptr<Job> job;

 private:
  using Tensors = std::array<float, size_t{2} * kTensors>;

  static std::vector<Buffer> BuffersOf(Tensors& values) {
    return {{0, values.data()}, {1, values.data() + 2}};
  }

  Tensors weights_ = {1, -2, 3, 0.5};
};

class SchedulesTest : public testing::Test {
 protected:
  // Starts trainers until one has finished, and returns the final state.
  absl::StatusOr<Values> Run(uint64_t seed, int percent) {
    for (int i = 0; i < kServers; ++i) routes[i].Reseed(seed * kServers + i, percent);
    std::unique_ptr<Life> zombie;
    int acknowledged = 0;
    for (int lives = 0; lives < 1000; ++lives) {
      auto life = std::make_unique<Life>();
      absl::Status status = life->Start(routes, early_weights);
      if (status.ok() && (life->done < acknowledged || life->done > kSteps)) {
        return Invalid("resumed at step {} after step {}", life->done, acknowledged);
      }
      // The last trainer had only been out of reach.
      if (status.ok() && zombie) {
        ++zombies;
        zombie->dead = false;
        if (std::exchange(zombie, nullptr)->Step(/*poison=*/100).ok()) {
          return Invalid("a zombie took a step");
        }
      }
      const bool started = status.ok();
      while (status.ok() && life->done < kSteps) {
        status = life->Step();
        if (status.ok() && moving) status = life->Move();
      }
      acknowledged = std::max(acknowledged, life->done);
      absl::StatusOr<Values> state = status.ok() ? life->ReadAll() : status;
      // A predecessor's late message may fence a trainer, or take the name of a job with no step.
      const bool expected = absl::IsAborted(state.status()) ||
                            (acknowledged == 0 && absl::IsAlreadyExists(state.status()));
      if (!expected) return state;
      life->dead = true;
      if (started) zombie = std::move(life);
    }
    return Invalid("no trainer finished");
  }

  void RunAll();

  std::string Holdings() {
    std::string text;
    for (Route& route : routes) text += "\n" + route.Describe().ShortDebugString();
    return text;
  }

  void RemoveJobs() {
    std::set<uint64_t> trained;
    for (Route& route : routes) {
      route.CountPredictions(predictions);
      route.RemoveJobs(trained);
    }
    EXPECT_EQ(trained.size(), 1);
  }

  Life::Routes routes;
  int zombies = 0;
  bool moving = false;
  bool early_weights = false;
  server::JobStats predictions;
};

void SchedulesTest::RunAll() {
  SetLeastSeverity(Severity::kWarning);
  const bool moves = std::exchange(moving, false);
  const bool early = std::exchange(early_weights, false);
  const Values expected = Run(0, 0).value();
  moving = moves;
  early_weights = early;
  ASSERT_EQ(expected.back(), kSteps - 1);
  const int first = FromEnvironment("FARSTEP_FIRST_SCHEDULE", 1);
  const int count = FromEnvironment("FARSTEP_SCHEDULES", early ? 500 : 2000);
  for (int seed = first; seed < first + count; ++seed) {
    RemoveJobs();
    const absl::StatusOr<Values> state = Run(seed, /*percent=*/5 + seed % 4 * 7);
    ASSERT_TRUE(state.ok()) << "seed " << seed << ": " << state.status() << Holdings();
    ASSERT_EQ(*state, expected) << "seed " << seed;
  }
  if (count < 100) return;
  EXPECT_GT(zombies, count / 10);
  if (early && !moves) {
    EXPECT_GT(predictions.predicted, 0);
    EXPECT_GT(predictions.mispredicted, 0);
  }
  for (const Route& route : std::span(routes).first(moving ? kServers : 2)) {
    for (const int fired : route.fired) EXPECT_GT(fired, count / 10);
  }
}

TEST_F(SchedulesTest, EveryScheduleEndsAsARunWithoutFaultsDoes) { RunAll(); }

TEST_F(SchedulesTest, SoDoesEveryOneThatMovesTheJobAfterEachStep) {
  moving = true;
  RunAll();
}

TEST_F(SchedulesTest, SoDoesEveryOneWithEarlyWeights) {
  early_weights = true;
  RunAll();
}

TEST_F(SchedulesTest, SoDoesEveryOneWithEarlyWeightsAndMoves) {
  early_weights = moving = true;
  RunAll();
}

}  // namespace
}  // namespace farstep
