// Jobs with replicas on real threads and transports, with chunks of full size. tests/simulation has
// the faults in every order.

#include <atomic>
#include <set>

#include "common/protocol/state_layout.h"
#include "server/server.h"
#include "tests/client/cluster.h"
#include "tests/client/observed.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

std::vector<server::ServerOptions> OnOwnHosts(int count, int64_t memory = 128 << 20) {
  std::vector<server::ServerOptions> servers(count);
  for (int i = 0; i < count; ++i) {
    servers[i] = {.memory = memory, .threads = 1 + i % 2, .host = std::to_string(i)};
  }
  return servers;
}

// A restart is noticed at once, so the usual patience costs no time.
JobOptions Replicated(const Cluster& cluster, Resume resume = Resume::kNo) {
  JobOptions options = cluster.Options("run", resume);
  options.replicas = 2;
  return options;
}

// Returns once the job has this many servers, and two copies of everything.
void TrainUntilWhole(Trainer& trainer, const Cluster& cluster, int witness, size_t servers) {
  const Clock::time_point end = Clock::now() + kPatience;
  do {
    ASSERT_LT(Clock::now(), end);
    std::this_thread::sleep_for(4 * kPollInterval);
    trainer.Train(1);
  } while (trainer->servers().size() != servers || cluster.Inspect(witness).unreplicated > 0);
}

class ReplicasOnWiresTest : public TransportTest {};
INSTANTIATE_TEST_SUITE_P(, ReplicasOnWiresTest,
                         testing::Values(Wire::kInProcess, Wire::kShm, Wire::kUcxTcp),
                         [](const auto& info) { return NameOf(info.param); });

TEST_P(ReplicasOnWiresTest, EachServerIsReplacedInTurnAndNoBitChanges) {
  Cluster cluster(GetParam(), OnOwnHosts(2), /*linked=*/true);
  Trainer trainer(Replicated(cluster));
  trainer.AddModel();
  trainer.Train(1);
  for (const int server : {0, 1}) {
    cluster.Restart(server);
    TrainUntilWhole(trainer, cluster, 1 - server, 2);
  }
  trainer.Train(1);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(static_cast<int>(trainer->progress().step)));
}

TEST(ReplicasTest, SumsOfEveryKindOfStateAreCaughtUpWithWhileEveryStepEditsTheWeights) {
  const auto train = [](Trainer& trainer, int tensor) {
    const auto step = static_cast<double>(trainer->progress().step);
    trainer.weight(tensor).Set(7, step);
    const Buffer weights{tensor, trainer.weight(tensor).data()};
    ASSERT_OK(trainer->AdoptEdits({&weights, 1}).Wait());
    for (const double part : {1 + step, 1.0 / 512}) {
      ASSERT_OK(trainer.Push(tensor, Values(trainer.weight(tensor).size(), part), /*sum=*/true));
    }
    ASSERT_OK(trainer.Commit({{tensor}}));
    ASSERT_OK(trainer->Pull({&weights, 1}, /*guard=*/false).Wait());
  };
  const TensorSpec spec{.name = "w",
                        .shape = {kChunkElements + 1001},
                        .dtype = Dtype::kBf16,
                        .moments = Moments::kInt8,
                        .average = true};
  const Cluster alone(Wire::kInProcess, 1);
  Trainer reference(alone.Options());
  const Cluster cluster(Wire::kInProcess, OnOwnHosts(4), /*linked=*/true);
  JobOptions options = Replicated(cluster);
  options.servers.resize(2);
  options.early_weights = true;
  Trainer trainer(options);
  reference.Add(spec);
  trainer.Add(spec);
  for (const int server : {0, 1}) {
    v1::DrainRequest drain;
    drain.set_draining(v1::DRAINING_YES);
    v1::DrainReply reply;
    if (server == 0) {
      train(reference, 0);
      train(trainer, 0);
      ASSERT_OK(trainer->Move({"server0:1", "server1:1", "server2:1", "server3:1"}));
    }
    ASSERT_OK(options.connect(options.servers[server])->Invoke({.request = drain, .reply = reply}));
    for (const auto end = Clock::now() + kPatience; cluster.Inspect(server).jobs > 0;) {
      ASSERT_LT(Clock::now(), end);
      train(reference, 0);
      train(trainer, 0);
    }
  }
  EXPECT_EQ(trainer->servers(), (std::vector<std::string>{"server2:1", "server3:1"}));
  EXPECT_EQ(trainer.ReadAll(), reference.ReadAll());
}

TEST(ReplicasTest, AMoveToMoreServersGivesTheOthersTheirMemoryBack) {
  const Cluster cluster(Wire::kInProcess, OnOwnHosts(4), /*linked=*/true);
  JobOptions options = Replicated(cluster);
  const std::vector<std::string> all = options.servers;
  options.servers.resize(2);
  Trainer trainer(options);
  trainer.Add({"w", {8 * kChunkElements}, Dtype::kBf16});
  trainer.Train(1);
  const Values before = trainer.ReadAll();
  const int64_t held = cluster.Inspect(0).memory;
  EXPECT_EQ(trainer->Move(all).value(), 8 * kChunkElements);
  for (int server = 0; server < 4; ++server) {
    EXPECT_NEAR(cluster.Inspect(server).memory, held / 2.0, held / 100.0);
  }
  EXPECT_EQ(trainer.ReadAll(), before);
  EXPECT_FAILS(trainer->Move({all[0]}), kInvalidArgument, "at least two servers");
}

TEST(ReplicasTest, AMoveToServersThatAreTooSmallIsRefusedAndTrainingGoesOn) {
  std::vector<server::ServerOptions> servers = OnOwnHosts(3);
  servers[2].memory = 5 << 20;
  const Cluster cluster(Wire::kInProcess, servers, /*linked=*/true);
  JobOptions options = Replicated(cluster);
  options.servers.resize(2);
  Trainer trainer(options);
  trainer.AddModel();
  trainer.Train(1);
  EXPECT_FAILS(trainer->Move({"server1:1", "server2:1"}), kResourceExhausted, "has room");
  trainer.Train(2);
  EXPECT_EQ(cluster.Inspect(0).unreplicated, 0);
  EXPECT_EQ(trainer.ReadAll(), Undisturbed(3));
}

TEST(ReplicasTest, AnAbandonedEditThatOnlyThePrimaryHasIsCopiedAgain) {
  Cluster cluster(Wire::kInProcess, OnOwnHosts(2), /*linked=*/true);
  Trainer trainer(Replicated(cluster));
  const int tensor = trainer.Add("w", {1, 2, 3}, Dtype::kFp32);
  trainer.Train(1);
  cluster.Inject(1, "Push", Fault::kDropRequest, kAlways);
  trainer.weight(tensor).Set(0, 50);
  const Buffer weights{tensor, trainer.weight(tensor).data()};
  trainer->AdoptEdits({&weights, 1});
  while (cluster.Fired() == 0) std::this_thread::yield();
  trainer->Abort("interrupted");
  cluster.Inject(1, "Push", Fault::kDropRequest, 0);
  ASSERT_OK(trainer->Pull({&weights, 1}, /*guard=*/false).Wait());
  trainer.Train(1);
  EXPECT_GT(cluster.Inspect(0).unreplicated, 0);
  TrainUntilWhole(trainer, cluster, 0, 2);
  cluster.Restart(0);
  EXPECT_GT(trainer.Read(State::kMaster, tensor)[0], 45);
}

TEST(ReplicasTest, CopiesThatDifferEndTheJobAndItsCheckpointIsRestored) {
  const Scratch scratch;
  const Cluster cluster(Wire::kInProcess, OnOwnHosts(2), /*linked=*/true);
  JobOptions options = Replicated(cluster, Resume::kIfPresent);
  options.checkpoints.folder = scratch.path();
  v1::PushRequest damage;
  Mutex mutex;
  Trainer trainer(Observed::Through(options, [&](const Call& call) {
    const MutexLock lock(mutex);
    if (const auto* commit = RequestOf<v1::CommitRequest>(call))
      *damage.mutable_stamp() = commit->stamp();
  }));
  const int tensor = trainer.Add("w", {1, 2, 3}, Dtype::kFp32);
  trainer.Train(1);
  ASSERT_OK(trainer->Save("", "").Wait());
  damage.mutable_stamp()->set_attempt(1);
  damage.set_field(v1::FIELD_STATE);
  damage.add_pieces();
  const std::vector<std::byte> zeros(StateLayout().Bytes(3));
  v1::PushReply reply;
  // Only the server whose stamp it is takes it.
  int damaged = 0;
  for (const std::string& address : options.servers) {
    damaged += options.connect(address)
                       ->Invoke({.request = damage, .reply = reply, .payload = {zeros}})
                       .ok()
                   ? 1
                   : 0;
  }
  ASSERT_EQ(damaged, 1);
  EXPECT_FAILS(trainer.Step({{tensor, {1, 1, 1}}}), kDataLoss, "differ in the state of chunk 0");
  Trainer resumed(options);
  EXPECT_NE(resumed->restored_from(), "");
  resumed.Train(2);
}

TEST(ReplicasTest, ServersThatCannotCallEachOtherAreRefusedAndKeepNothing) {
  const Cluster cluster(Wire::kInProcess, 2);
  EXPECT_FAILS(Job::Open(Replicated(cluster)), kFailedPrecondition, "must reach each other");
  EXPECT_EQ(cluster.Inspect(0).jobs + cluster.Inspect(1).jobs, 0);
}

TEST(ReplicasTest, TheRanksStatesGoToOneServerOrWithReplicasToTwo) {
  for (const int replicas : {1, 2}) {
    const Cluster cluster(Wire::kInProcess, OnOwnHosts(5), /*linked=*/true);
    JobOptions options = cluster.Options("run", Resume::kIfPresent);
    options.replicas = replicas;
    Mutex mutex;
    std::set<uint64_t> servers;
    const std::string secret(40'000, 's');
    const auto note_servers = [&](const Call& call) {
      if (call.request.SerializeAsString().find(secret) == std::string::npos) return;
      const MutexLock lock(mutex);
      servers.insert(StampOf(call.request)->incarnation());
    };
    OnRanks(Observed::Through(options, note_servers), 3, [&](const JobOptions& own) {
      Trainer trainer(own);
      EXPECT_OK(trainer.Commit({}, {.state = secret + std::to_string(own.rank)}));
    });
    EXPECT_EQ(servers.size(), replicas);
    EXPECT_EQ(Trainer(options)->resumed_states(),
              (std::vector{secret + "0", secret + "1", secret + "2"}));
  }
}

TEST(ReplicasTest, AMoveWithoutThemPassesThroughRankZeroOnlyIfItMust) {
  for (const bool linked : {false, true}) {
    const Cluster cluster(Wire::kInProcess, OnOwnHosts(2), linked);
    JobOptions options = cluster.Options();
    options.servers.pop_back();
    std::atomic<int> relayed = 0;
    Trainer trainer(Observed::Through(options, [&](const Call& call) {
      const auto* push = RequestOf<v1::PushRequest>(call);
      if (push != nullptr && push->field() == v1::FIELD_STATE) ++relayed;
    }));
    trainer.AddModel();
    trainer.Train(1);
    ASSERT_OK(trainer->Move({"server1:1"}));
    EXPECT_EQ(relayed == 0, linked);
    trainer.Train(1);
    EXPECT_EQ(trainer.ReadAll(), Undisturbed(2));
  }
}

}  // namespace
}  // namespace farstep
