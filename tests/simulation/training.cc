#include "tests/simulation/training.h"

#include <array>
#include <bit>
#include <cmath>

#include "common/base/status.h"
#include "farstep/reader.h"
#include "tests/simulation/scheduler.h"

namespace farstep::simulation {
namespace {

constexpr int kElements = 4;
// Each is one chunk. Those with odd numbers are bf16.
constexpr int kTensors = 7;
// Its sum depends on the order of three ranks, so it is left out of what is compared with another
// run. The job's own comparisons of its two copies cover it.
constexpr int kUnordered = kTensors - 1;
constexpr int kOverflowingStep = 2;

// Room for any tensor's values.
using Row = std::array<float, kElements>;
using Rows = std::array<Row, kTensors>;

bool IsNarrow(int tensor) { return tensor % 2 == 1; }

void Put(Rows& rows, int tensor, int at, float value) {
  if (IsNarrow(tensor)) {
    reinterpret_cast<uint16_t*>(rows[tensor].data())[at] = std::bit_cast<uint32_t>(value) >> 16;
  } else {
    rows[tensor][at] = value;
  }
}

float Get(const Rows& rows, int tensor, int at) {
  if (!IsNarrow(tensor)) return rows[tensor][at];
  return std::bit_cast<float>(uint32_t{reinterpret_cast<const uint16_t*>(rows[tensor].data())[at]}
                              << 16);
}

std::vector<Buffer> BuffersOf(Rows& rows) {
  std::vector<Buffer> buffers;
  buffers.reserve(kTensors);
  for (int tensor = 0; tensor < kTensors; ++tensor)
    buffers.push_back({tensor, rows[tensor].data()});
  return buffers;
}

std::string Compared(const Rows& rows) {
  return {reinterpret_cast<const char*>(rows.data()), kUnordered * sizeof(Row)};
}

// Small whole numbers, so that their sum is exact. A stale weight changes them.
Rows GradientsAt(const Rows& weights, int done, int rank, double loss_scale) {
  Rows gradients{};
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    for (int at = 0; at < kElements; ++at) {
      const auto bits = std::bit_cast<uint32_t>(Get(weights, tensor, at));
      float value = static_cast<float>((bits % 251 + 3 * rank + done) % 17) - 8;
      if (tensor == kUnordered) value = std::array{1e8F, 3.0F, -1e8F}.at(rank);
      if (done == kOverflowingStep && rank == 0) value = INFINITY;
      Put(gradients, tensor, at, value * static_cast<float>(loss_scale));
    }
  }
  return gradients;
}

// Large ones take another way to their servers.
std::string StateAfter(int step, int rank) {
  return fmt::format("{} {}", step, rank) + std::string(step % 4 == 0 ? 40'000 : 0, '.');
}

absl::StatusOr<std::string> ReadState(Job& job) {
  std::string state = fmt::format("{} {} ", job.progress().step, job.loss_scale());
  for (const State array : {State::kMaster, State::kExpAvg, State::kExpAvgSq}) {
    Rows values{};
    FARSTEP_RETURN_IF_ERROR(job.Read(array, BuffersOf(values)).Wait());
    state += Compared(values);
  }
  return state;
}

absl::Status TakeStep(Job& job, const JobOptions& options, const Script& script, int done,
                      Rows& weights) {
  // On every rank, since a slow one may have pulled it already.
  if (script.edits && done % 3 == 1) Put(weights, done % kUnordered, 0, 0.5);
  Rows gradients = GradientsAt(weights, done, options.rank, job.loss_scale());
  const StepOptions step{.groups = {{.lr = 0.1}},
                         .max_grad_norm = script.ranks < 3 && done % 4 == 3 ? 1.0 : 0.0,
                         .state = StateAfter(done + 1, options.rank)};
  std::vector<Update> updates;
  updates.reserve(kTensors);
  for (int tensor = 0; tensor < kTensors; ++tensor) updates.push_back({tensor});
  job.ExpectCommit(updates, step);
  if (options.rank == 0) job.AdoptEdits(BuffersOf(weights));
  job.Push(BuffersOf(gradients), /*sum=*/script.ranks > 1);
  return job.Commit(updates, step).status();
}

}  // namespace

void History::Check(bool holds, const std::string& otherwise) {
  if (!holds) failure.Update(absl::InternalError(otherwise));
}

Trainers::Trainers(Network& network, int number, const Script& script, const JobOptions& options,
                   History& history)
    : number_(number), script_(script), history_(history), running_(script.ranks) {
  for (int rank = 0; rank < script.ranks; ++rank) {
    const auto process = std::make_shared<Process>(Process{.trainer = number, .rank = rank});
    processes_.push_back(process);
    JobOptions own = options;
    own.rank = rank;
    own.ranks = script.ranks;
    own.early_weights = script.early_weights;
    own.publish_every = script.publishes ? 1 : 0;
    own.loss_scale = {.initial = 4, .dynamic = true, .window = 5};
    own.connect = network.From(process);
    own.interrupted = [process] { return process->dead; };
    own.broadcast = [this](const std::string& bytes) {
      if (!bytes.empty()) join_info_ = bytes;
      while (join_info_.empty()) std::this_thread::sleep_for(kPollInterval);
      return join_info_;
    };
    threads_.emplace_back([this, own] {
      status_.Update(At(fmt::format("rank {}", own.rank), RunRank(own)));
      // As a launcher does.
      if (!status_.ok()) Kill();
      --running_;
    });
  }
}

Trainers::~Trainers() {
  Kill();
  for (std::thread& thread : threads_) thread.join();
}

void Trainers::Kill() {
  for (const auto& process : processes_) process->dead = true;
}

absl::Status Trainers::RunRank(const JobOptions& options) {
  const auto taken_before =
      static_cast<int>(history_.trainers.empty() ? 0 : history_.trainers.rbegin()->first);
  Rows weights{};
  FARSTEP_ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, Job::Open(options));
  std::vector<TensorSpec> specs;
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    specs.push_back(
        {fmt::format("t{}", tensor), {kElements}, IsNarrow(tensor) ? Dtype::kBf16 : Dtype::kFp32});
    for (int at = 0; at < kElements; ++at)
      Put(weights, tensor, at, static_cast<float>(tensor - at));
  }
  FARSTEP_RETURN_IF_ERROR(job->Add(specs).status());
  const std::vector<std::string>& states = job->resumed_states();
  int done = states.empty() ? 0 : std::stoi(states[0]);
  history_.Check(
      done >= taken_before,
      fmt::format("resumed after step {}, though step {} was taken", done, taken_before));
  history_.Check(done == 0 || states.at(options.rank) == StateAfter(done, options.rank),
                 "a rank got another state back");
  if (done > 0) FARSTEP_RETURN_IF_ERROR(job->Pull(BuffersOf(weights), /*guard=*/false).Wait());

  while (done < kSteps) {
    std::this_thread::sleep_for(UpTo(std::array{0.0, 0.01, 1.0, 4.0}.at(Random(4))));
    FARSTEP_RETURN_IF_ERROR(TakeStep(*job, options, script_, done, weights));
    const int first = history_.trainers.try_emplace(++done, number_).first->second;
    history_.Check(first == number_, fmt::format("step {} has two histories", done));
    if (!script_.save_to.empty() && done % 5 == 0) {
      const Transfer save = job->Save(script_.save_to, "");
      if (done == 10) {
        FARSTEP_RETURN_IF_ERROR(save.Wait());
        FARSTEP_RETURN_IF_ERROR(job->Load(script_.save_to).status());
      }
    }
    if (!script_.move_to.empty() && done == 7) {
      // It is refused if one of those servers is failing.
      absl::Status moved = job->Move(script_.move_to).status();
      if (!job->settled()) return moved;
    }
    FARSTEP_RETURN_IF_ERROR(job->Pull(BuffersOf(weights), /*guard=*/false).Wait());
    if (options.rank == 0) history_.weights[job->progress().step] = Compared(weights);
  }
  FARSTEP_ASSIGN_OR_RETURN(const std::string state, ReadState(*job));
  history_.Check(history_.state.empty() || history_.state == state, "the ranks read other states");
  history_.state = state;
  return job->Close(/*remove=*/false);
}

int ReadVersions(Network& network, const std::shared_ptr<Process>& process, const History& expected,
                 History& history) {
  ReaderOptions options{.job = "run",
                        .timeout = 20,
                        .interrupted = [&] { return process->dead; },
                        .connect = network.From(process)};
  for (int server = 0; server < network.size(); ++server) {
    options.servers.push_back(Network::AddressOf(server));
  }
  int versions = 0;
  int64_t last = 0;
  for (absl::StatusOr<std::unique_ptr<Reader>> reader; !process->dead;) {
    std::this_thread::sleep_for(UpTo(2));
    if (!reader.ok()) reader = Reader::Open(options);
    const auto snapshot = reader.ok() ? (*reader)->Lease() : reader.status();
    Rows weights{};
    if (!snapshot.ok() || !(*snapshot)->Read(BuffersOf(weights)).ok()) continue;
    ++versions;
    const int64_t step = (*snapshot)->step();
    history.Check(step >= std::exchange(last, step), "a reader got an older version");
    history.Check(Compared(weights) == expected.weights.at(step),
                  fmt::format("a reader got wrong weights for step {}", step));
  }
  return versions;
}

}  // namespace farstep::simulation
