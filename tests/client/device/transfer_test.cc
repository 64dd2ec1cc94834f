// A job's transfers for a GPU, simulated or real.

#include <gmock/gmock.h>

#include <deque>
#include <thread>

#include "common/base/status.h"
#include "common/protocol/endpoint.h"
#include "farstep/v1/optimizer.pb.h"
#include "kernels/cpu/kernels.h"
#include "tests/client/device/rig.h"

namespace farstep::client {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using testing::HasSubstr;

using TransferTest = RigTest;

constexpr auto kSlowKernel = 150ms;

TEST_F(TransferTest, DeltasGiveTheDenseBitsAmongTensorsThatTravelDense) {
  // A whole tensor, one too small for deltas, and a shard that begins and ends within blocks.
  const std::vector<TensorSpec> specs = {{"whole", {kElements}, Dtype::kBf16},
                                         {"small", {9}, Dtype::kBf16},
                                         {"sharded", {50'000}, Dtype::kFp16}};
  const Region shard{.offset = 4099, .run = 30'001};
  const auto job = OpenJob({.deltas = Deltas::kOn});
  ASSERT_OK(job->ReserveGpu(0));
  ASSERT_OK(job->Add(specs));
  std::deque<Bytes> values;
  std::vector<Buffer> on_host;
  std::vector<Buffer> on_gpu;
  for (int id = 0; id < 3; ++id) {
    values.push_back(RandomBytes(2 * specs[id].shape[0], id));
    on_host.push_back({id, values.back().data()});
    on_gpu.push_back(
        {id, OnGpu(values.back()), id == 2 ? std::optional(shard) : std::nullopt, rig.On(0)});
  }
  ASSERT_OK(job->AdoptEdits(on_host).Wait());
  // The exponents are random, so each rate changes some weights by little, and some by much.
  const StepOptions options{.groups = {{.lr = 1e-30, .eps = 1e-37}, {.lr = 1e-6}}};
  for (int step = 0; step < 4; ++step) {
    ASSERT_OK(job->Push(on_host, false).Wait());
    ASSERT_OK(job->Commit({{{0}, {1}, {2, 1}}}, options));
    const int64_t before = job->traffic().pulled;
    ASSERT_OK(job->Pull(on_gpu, /*guard=*/step == 2).Wait());
    const bool coded = job->traffic().pulled - before < 2 * kElements;
    EXPECT_EQ(coded, step > 0);
    for (const Buffer& buffer : on_gpu) {
      std::vector<float> masters(buffer.region ? shard.size() : specs[buffer.tensor].shape[0]);
      ASSERT_OK(
          job->Read(State::kMaster, {{{buffer.tensor, masters.data(), buffer.region}}}).Wait());
      Bytes expected(2 * masters.size());
      kernels::Narrow(masters.data(), std::ssize(masters), specs[buffer.tensor].dtype,
                      expected.data());
      ASSERT_TRUE(rig.Get(static_cast<std::byte*>(buffer.data), std::ssize(expected)) == expected)
          << "tensor " << buffer.tensor << ", step " << step;
    }
  }
}

TEST_F(TransferTest, GradientsStayOnTheGpuForATransportThatReadsThemThere) {
  // Stands in for a network card.
  struct Card final : Endpoint {
    absl::Status Invoke(const Call& call) override {
      const auto* push = dynamic_cast<const v1::PushRequest*>(&call.request);
      if (push == nullptr || push->field() != v1::FIELD_GRADIENT) return server->Invoke(call);
      FARSTEP_ASSIGN_OR_RETURN(const std::span<const std::byte> on_gpu, call.gpu_payload->Gather());
      Bytes bytes;
      std::thread([&] {
        call.gpu_payload->EnterGpu();
        bytes = rig->Get(on_gpu.data(), std::ssize(on_gpu));
      }).join();
      *read += std::ssize(bytes);
      return server->Invoke({.request = call.request, .reply = call.reply, .payload = {bytes}});
    }
    int Lanes() const override { return 1; }

    std::shared_ptr<Endpoint> server;
    Rig* rig = nullptr;
    int64_t* read = nullptr;
  };
  int64_t read = 0;
  const auto job = OpenWithTensor(kElements, {}, 1, [&](std::shared_ptr<Endpoint> server) {
    auto card = std::make_shared<Card>();
    std::tie(card->server, card->rig, card->read) = std::tuple(std::move(server), &rig, &read);
    return card;
  });
  std::byte* weight = Filled(kElements, 1);
  ASSERT_OK(job->Step({{{0, 0, weight, Filled(kElements, 3), rig.On(0)}}}, step_options));
  EXPECT_EQ(read, 4 * kElements);
  EXPECT_TRUE(AllNear(StateOf(*job, State::kExpAvg), 0.3F));
  EXPECT_TRUE(AllNear(FloatsAt(weight, kElements), 0.9F));
}

TEST_F(TransferTest, StepsAreBitIdenticalToThoseOnTheHost) {
  std::vector<TensorSpec> specs = {{"large", {kElements}, Dtype::kBf16}, {"empty", {0}}};
  for (int i = 0; i < 120; ++i) {
    specs.push_back({std::to_string(i), {1 + i * i}, static_cast<Dtype>(1 + i % 3)});
  }
  for (const bool pin : {true, false}) {
    const auto on_host = OpenJob();
    const auto on_gpu = OpenJob({.pin_memory = pin, .ring_slots = 2});
    ASSERT_OK(on_gpu->ReserveGpu(0));
    ASSERT_OK(on_host->Add(specs));
    ASSERT_OK(on_gpu->Add(specs));
    std::deque<Bytes> memory;
    std::vector<Parameter> expected;
    std::vector<Parameter> actual;
    for (int i = 0; i < std::ssize(specs); ++i) {
      const int64_t bytes = specs[i].shape[0] * SizeOf(specs[i].dtype);
      Bytes& weight = memory.emplace_back(RandomBytes(bytes, 2 * i));
      Bytes& gradient = memory.emplace_back(RandomBytes(bytes, 2 * i + 1));
      expected.push_back({i, 0, weight.data(), gradient.data()});
      if (bytes == 0) {
        actual.push_back({i, 0, nullptr, nullptr, rig.On(0)});
      } else if (i % 50 == 49) {
        actual.push_back({i, 0, memory.emplace_back(weight).data(), gradient.data()});
      } else {
        actual.push_back({i, 0, OnGpu(weight), OnGpu(gradient), rig.On(i / 41)});
      }
    }
    StepOptions clipped = step_options;
    clipped.max_grad_norm = 1;
    for (int step = 0; step < 2; ++step) {
      const double norm = on_host->Step(expected, clipped).value().grad_norm;
      ASSERT_GT(norm, 1);
      EXPECT_EQ(on_gpu->Step(actual, clipped).value().grad_norm, norm);
    }
    for (int i = 0; i < std::ssize(specs); ++i) {
      const int64_t bytes = specs[i].shape[0] * SizeOf(specs[i].dtype);
      if (bytes == 0) continue;
      const auto* weight = static_cast<const std::byte*>(actual[i].weight);
      const Bytes got = actual[i].gpu ? rig.Get(weight, bytes) : Bytes(weight, weight + bytes);
      ASSERT_EQ(std::memcmp(got.data(), expected[i].weight, bytes), 0) << specs[i].name;
    }
    EXPECT_EQ(on_gpu->traffic().pushed, on_host->traffic().pushed);
  }
}

TEST_F(TransferTest, APushWaitsForASlowKernelOnTheCallersStream) {
  for (const int stream : {0, 1}) {
    const auto job = OpenWithTensor(kElements);
    std::byte* gradient = Filled(kElements, 100);
    const std::byte* late = Filled(kElements, 2);
    rig.Stall(stream, kSlowKernel);
    rig.Copy(stream, gradient, late, 4 * kElements);
    job->Push({{{0, gradient, std::nullopt, rig.On(stream)}}}, /*sum=*/false);
    ASSERT_OK(job->Commit(update, step_options));
    EXPECT_TRUE(AllNear(StateOf(*job, State::kExpAvg), 0.2)) << "stream " << stream;
  }
}

TEST_F(TransferTest, EachBufferOfATransferWaitsForItsOwnStream) {
  constexpr int64_t kHalf = 1000;
  const auto job = OpenWithTensor(2 * kHalf);
  std::byte* first = Filled(kHalf, 7);
  std::byte* second = Filled(kHalf, 100);
  rig.Stall(2, kSlowKernel);
  rig.Copy(2, second, first, 4 * kHalf);
  const std::vector<Buffer> halves = {{0, first, Region{0, kHalf}, rig.On(1)},
                                      {0, second, Region{kHalf, kHalf}, rig.On(2)}};
  ASSERT_OK(job->Write(State::kExpAvg, halves).Wait());
  EXPECT_TRUE(AllNear(StateOf(*job, State::kExpAvg), 7));
}

TEST_F(TransferTest, AnEditThatIsStillQueuedIsAdopted) {
  const auto job = OpenWithTensor(kElements);
  const Buffer weight{0, Filled(kElements, 1), std::nullopt, rig.On(1)};
  const std::byte* edit = Filled(kElements, 5);
  ASSERT_OK(job->AdoptEdits({&weight, 1}).Wait());
  rig.Stall(1, kSlowKernel);
  rig.Copy(1, static_cast<std::byte*>(weight.data), edit, 4 * kElements);
  ASSERT_OK(job->AdoptEdits({&weight, 1}).Wait());
  EXPECT_TRUE(AllNear(StateOf(*job, State::kMaster), 5));
}

TEST_F(TransferTest, APullWaitsForKernelsThatReadTheOldWeights) {
  const auto job = OpenWithTensor(kElements);
  std::vector<float> masters(kElements, 3);
  ASSERT_OK(job->Write(State::kMaster, {{{0, masters.data()}}}).Wait());
  std::byte* weight = Filled(kElements, 1);
  std::byte* seen = Filled(kElements, 0);
  rig.Stall(1, kSlowKernel);
  rig.Copy(1, seen, weight, 4 * kElements);
  ASSERT_OK(job->Pull({{{0, weight, std::nullopt, rig.On(1)}}}, /*guard=*/false).Wait());
  EXPECT_TRUE(AllNear(FloatsAt(weight, kElements), 3));
  rig.Synchronize(1);
  EXPECT_TRUE(AllNear(FloatsAt(seen, kElements), 1));
}

TEST_F(TransferTest, AGradientMayBeOverwrittenOnceItsPushIsDone) {
  const auto job = OpenWithTensor(kElements);
  std::byte* gradient = Filled(kElements, 2);
  const Bytes garbage = RandomBytes(4 * kElements, 0);
  const Transfer push = job->Push({{{0, gradient, std::nullopt, rig.On(0)}}}, /*sum=*/false);
  while (!push.Done()) std::this_thread::yield();
  rig.Put(gradient, garbage);
  ASSERT_OK(job->Commit(update, step_options));
  EXPECT_TRUE(AllNear(StateOf(*job, State::kExpAvg), 0.2));
}

TEST_F(TransferTest, OnlyTheEditedChunkIsSent) {
  const auto job = OpenWithTensor(kElements);
  std::byte* weight = Filled(kElements, 1);
  const Parameter parameter{0, 0, weight, Filled(kElements, 1), rig.On(0)};
  const Buffer buffer{0, weight, std::nullopt, rig.On(0)};
  ASSERT_OK(job->Step({&parameter, 1}, step_options));
  const int64_t before = job->traffic().pushed;
  ASSERT_OK(job->AdoptEdits({&buffer, 1}).Wait());
  EXPECT_EQ(job->traffic().pushed, before);

  constexpr int64_t kEdited = 6 * kChunkElements - 1;
  rig.Put(weight + 4 * kEdited, BytesOf<float>({5}));
  ASSERT_OK(job->AdoptEdits({&buffer, 1}).Wait());
  EXPECT_EQ(job->traffic().pushed, before + 4 * kChunkElements);
  std::vector<float> masters = StateOf(*job, State::kMaster);
  EXPECT_EQ(std::exchange(masters[kEdited], 0.9), 5);
  EXPECT_TRUE(AllNear(masters, 0.9));
}

TEST_F(TransferTest, AGuardedPullKeepsAnEditAndSaysSo) {
  constexpr int64_t kSize = 1000;
  const auto job = OpenWithTensor(kSize);
  std::byte* weight = Filled(kSize, 1);
  const std::vector<Buffer> weights = {{0, weight, std::nullopt, rig.On(1)}};
  const std::vector<Buffer> gradients = {{0, Filled(kSize, 1), std::nullopt, rig.On(1)}};
  const std::byte* edit = Filled(kSize, 5);
  job->AdoptEdits(weights);
  job->Push(gradients, /*sum=*/false);
  ASSERT_OK(job->Commit(update, step_options));
  ASSERT_OK(job->Pull(weights, /*guard=*/true).Wait());
  EXPECT_TRUE(AllNear(FloatsAt(weight, kSize), 0.9));

  job->Push(gradients, /*sum=*/false);
  ASSERT_OK(job->Commit(update, step_options));
  rig.Stall(1, kSlowKernel);
  rig.Copy(1, weight, edit, 4 * kSize);
  const absl::Status status = job->Pull(weights, /*guard=*/true).Wait();
  EXPECT_THAT(status.ToString(), HasSubstr("tensor 'w' was edited"));
  EXPECT_TRUE(AllNear(FloatsAt(weight, kSize), 5));
}

TEST_F(TransferTest, AGuardedPullUpdatesTheChunksBesideAnEditAndTheEditIsThenAdopted) {
  constexpr int64_t kSize = 2 * kChunkElements;
  const auto job = OpenWithTensor(kSize, {}, /*servers=*/1);
  std::byte* weight = Filled(kSize, 1);
  const std::vector<Buffer> weights = {{0, weight, std::nullopt, rig.On(0)}};
  job->AdoptEdits(weights);
  job->Push({{{0, Filled(kSize, 1), std::nullopt, rig.On(0)}}}, /*sum=*/false);
  ASSERT_OK(job->Commit(update, step_options));
  rig.Put(weight, BytesOf(std::vector<float>(kChunkElements, 5)));
  EXPECT_FAILS(job->Pull(weights, /*guard=*/true).Wait(), kFailedPrecondition, "was edited");
  EXPECT_TRUE(AllNear(FloatsAt(weight, kChunkElements), 5));
  EXPECT_TRUE(AllNear(FloatsAt(weight + 4 * kChunkElements, kChunkElements), 0.9));

  const int64_t before = job->traffic().pushed;
  ASSERT_OK(job->AdoptEdits(weights).Wait());
  EXPECT_EQ(job->traffic().pushed, before + 4 * kChunkElements);
  EXPECT_EQ(StateOf(*job, State::kMaster), FloatsAt(weight, kSize));
}

TEST_F(TransferTest, WeightsThatAreBeingPulledAreNotTakenForEdits) {
  const auto job = OpenWithTensor(kElements);
  const std::vector<Buffer> weights = {{0, Filled(kElements, 1), std::nullopt, rig.On(0)}};
  const std::vector<Buffer> gradients = {{0, Filled(kElements, 1), std::nullopt, rig.On(0)}};
  for (int step = 0; step < 5; ++step) {
    job->AdoptEdits(weights);
    job->Push(gradients, /*sum=*/false);
    ASSERT_OK(job->Commit(update, step_options));
    job->Pull(weights, /*guard=*/true);
  }
  EXPECT_EQ(job->traffic().pushed, (1 + 5) * 4 * kElements);
  EXPECT_TRUE(AllNear(StateOf(*job, State::kMaster), 0.5));
}

TEST_F(TransferTest, AGradientThatWasDroppedIsReplaced) {
  // One frame, so that the other lanes are free and its replacement can overtake it.
  constexpr int64_t kSize = 1000;
  for (const bool late : {false, true}) {
    const auto job = OpenWithTensor(kSize);
    const Buffer dropped{0, Filled(kSize, 100), std::nullopt, rig.On(1)};
    const Buffer kept{0, Filled(kSize, 2), std::nullopt, rig.On(2)};
    rig.Stall(late ? 1 : 2, kSlowKernel);
    job->Push({&dropped, 1}, /*sum=*/false);
    ASSERT_OK(job->DropGradients(std::array{0}));
    job->Push({&kept, 1}, /*sum=*/false);
    ASSERT_OK(job->Commit(update, step_options));
    EXPECT_TRUE(AllNear(StateOf(*job, State::kExpAvg), 0.2)) << late;
  }
}

TEST_F(TransferTest, AStridedRegionOfTheStateIsWrittenAndReadBack) {
  const auto job = OpenWithTensor(kElements);
  const Region region{.offset = 5, .run = 333, .stride = 1000, .count = 2000};
  const Bytes values = RandomBytes(4 * region.size(), 1);
  ASSERT_OK(job->Write(State::kExpAvg, {{{0, OnGpu(values), region, rig.On(1)}}}).Wait());
  Bytes on_host(values.size());
  ASSERT_OK(job->Read(State::kExpAvg, {{{0, on_host.data(), region}}}).Wait());
  EXPECT_TRUE(on_host == values);
  std::byte* on_gpu = Filled(region.size(), 0);
  ASSERT_OK(job->Read(State::kExpAvg, {{{0, on_gpu, region, rig.On(2)}}}).Wait());
  EXPECT_TRUE(rig.Get(on_gpu, std::ssize(values)) == values);
}

TEST_F(TransferTest, OneSlotServesManyServers) {
  const auto job = OpenWithTensor(kElements, {.ring_slots = 1}, /*servers=*/6);
  std::byte* weight = Filled(kElements, 1);
  const std::vector<Buffer> weights = {{0, weight, std::nullopt, rig.On(0)}};
  const std::vector<Buffer> gradients = {{0, Filled(kElements, 1), std::nullopt, rig.On(0)}};
  ASSERT_OK(job->AdoptEdits(weights).Wait());
  for (int step = 0; step < 4; ++step) {
    // Beside the last step's pull.
    job->Push(gradients, /*sum=*/false);
    ASSERT_OK(job->Commit(update, step_options));
    const Transfer pull = job->Pull(weights, /*guard=*/true);
    if (step < 3) continue;
    ASSERT_OK(pull.Wait());
  }
  EXPECT_TRUE(AllNear(FloatsAt(weight, kElements), 0.6));
}

TEST_F(TransferTest, MistakesAreRefusedByName) {
  const auto job = OpenJob();
  ASSERT_OK(job->Add({{.name = "w", .shape = {4}, .dtype = Dtype::kFp32}}));
  const auto pull_into = [&](void* data) {
    return job->Pull({{{0, data, std::nullopt, rig.On(0)}}}, /*guard=*/false).Wait().ToString();
  };
  EXPECT_THAT(pull_into(Filled(4, 1)), HasSubstr("'w': its buffer is on cuda:0; call ReserveGpu"));
  EXPECT_TRUE(absl::IsInvalidArgument(job->ReserveGpu(-1)));
  EXPECT_THAT(OpenJob({.ring_slots = 0})->ReserveGpu(0).ToString(), HasSubstr("ring_slots"));

  ASSERT_OK(job->ReserveGpu(0));
  std::vector<float> on_host(4);
  EXPECT_THAT(pull_into(on_host.data()),
              testing::ContainsRegex("INVALID_ARGUMENT: tensor 'w'.* cuda:0 .physical GPU"));
  EXPECT_EQ(pull_into(Filled(4, 1)), "OK");
}

}  // namespace
}  // namespace farstep::client
