#include "tests/client/cluster.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <filesystem>
#include <future>
#include <stdexcept>
#include <utility>

#include "client/base/proto_convert.h"
#include "client/transport/transport_selector.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/protocol/state_layout.h"
#include "server/server.h"
#include "server/transport/listener.h"

namespace farstep {
namespace {

void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

}  // namespace

Transport Select(Wire wire) {
  if (wire != Wire::kUcxTcp && wire != Wire::kUcxShm) {
    return wire == Wire::kShm ? Transport::kShm : Transport::kGrpc;
  }
  // `./dev test-rdma` gives its own.
  static const bool kGiven = std::getenv("UCX_TLS") != nullptr;
  if (!kGiven) setenv("UCX_TLS", wire == Wire::kUcxTcp ? "tcp" : "sm", /*overwrite=*/1);
  return Transport::kUcx;
}

std::string NameOf(Wire wire) {
  return std::array{"InProcess", "Grpc", "Shm", "UcxTcp", "UcxShm"}[static_cast<int>(wire)];
}

Scratch::Scratch()
    : path_(std::filesystem::canonical(testing::TempDir()) /
            fmt::format("farstep-{:x}", RandomId())) {
  std::filesystem::create_directory(path_);
}

Scratch::~Scratch() { std::filesystem::remove_all(path_); }

// One address: a server behind its faults.
class Cluster::Node final : public Endpoint {
 public:
  Node(Wire transport, int index, server::ServerOptions options)
      : options_(std::move(options)), server_(std::make_shared<server::Server>(options_)) {
    if (transport != Wire::kInProcess) {
      const server::Offer offer{.ucx = Select(transport) == Transport::kUcx};
      listener_ = server::Listener::Start("127.0.0.1:0", *this, {}, {}, offer).value();
    }
    address_ = listener_ ? listener_->address() : fmt::format("server{}:1", index);
  }

  const std::string& address() const { return address_; }
  int Lanes() const override { return options_.threads; }

  absl::Status Invoke(const Call& call) override {
    const std::optional<Fault> fault = NextFault(std::string(call.request.GetDescriptor()->name()));
    if (!fault) return Current()->Invoke(call);
    if (fault == Fault::kDropReply) FARSTEP_RETURN_IF_ERROR(Current()->Invoke(call));
    return absl::UnavailableError("the connection broke");
  }

  void Inject(const std::string& method, Fault fault, int times) {
    const MutexLock lock(mutex_);
    faults_[method + "Request"] = {fault, times};
  }

  int Fired() {
    const MutexLock lock(mutex_);
    return fired_;
  }

  void Restart() {
    const MutexLock lock(mutex_);
    std::exchange(server_, std::make_shared<server::Server>(options_))->Stop();
  }

  void Kill() { Current()->Stop(); }

  std::shared_ptr<server::Server> Current() {
    const MutexLock lock(mutex_);
    return server_;
  }

 private:
  std::optional<Fault> NextFault(const std::string& request) {
    const MutexLock lock(mutex_);
    auto& [fault, times] = faults_[request];
    if (times == 0) return std::nullopt;
    --times;
    ++fired_;
    return fault;
  }

  const server::ServerOptions options_;
  std::string address_;
  Mutex mutex_;
  std::shared_ptr<server::Server> server_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::pair<Fault, int>> faults_ ABSL_GUARDED_BY(mutex_);
  int fired_ ABSL_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<server::Listener> listener_;  // Last, since its calls use the rest.
};

Cluster::Cluster(Wire transport, int servers, int64_t memory, const std::string& data_dir)
    : transport_(transport) {
  SetLeastSeverity(Severity::kWarning);
  std::shared_ptr<checkpoint::Folder> folder;
  if (!data_dir.empty())
    folder = std::make_shared<checkpoint::Folder>(checkpoint::Folder::Make(data_dir).value());
  for (int i = 0; i < servers; ++i) {
    nodes_.push_back(std::make_shared<Node>(
        transport, i,
        server::ServerOptions{.memory = memory, .threads = 1 + i % 3, .data_dir = folder}));
  }
}

Cluster::Cluster(Wire transport, const std::vector<server::ServerOptions>& servers, bool linked)
    : transport_(transport) {
  SetLeastSeverity(Severity::kWarning);
  // A server that owned another could not end.
  const Connector borrow = [this](const std::string& address) {
    return std::shared_ptr<Endpoint>(std::shared_ptr<void>(),
                                     std::ranges::find(nodes_, address, &Node::address)->get());
  };
  for (server::ServerOptions options : servers) {
    if (linked) {
      options.connect = transport == Wire::kInProcess
                            ? borrow
                            : client::MakeConnector({}, Transport::kAuto).value();
    }
    nodes_.push_back(std::make_shared<Node>(transport, static_cast<int>(nodes_.size()), options));
  }
}

Cluster::~Cluster() {
  for (const auto& node : nodes_) node->Kill();
}

JobOptions Cluster::Options(const std::string& name, Resume resume) const {
  JobOptions options{.name = name,
                     .resume = resume,
                     .timeout = 60,
                     .transport = Select(transport_),
                     .deltas = Deltas::kOn};
  for (const auto& node : nodes_) options.servers.push_back(node->address());
  if (transport_ == Wire::kInProcess) {
    options.connect = [this](const std::string& address) {
      return *std::ranges::find(nodes_, address, &Node::address);
    };
  }
  return options;
}

void Cluster::Inject(int server, const std::string& method, Fault fault, int times) {
  nodes_[server]->Inject(method, fault, times);
}

int Cluster::Fired() const {
  int fired = 0;
  for (const auto& node : nodes_) fired += node->Fired();
  return fired;
}

void Cluster::Kill(int server) { nodes_[server]->Kill(); }

void Cluster::Restart(int server) { nodes_[server]->Restart(); }

Holdings Cluster::Inspect(int server) const {
  v1::DescribeReply reply;
  ThrowIfError(
      nodes_[server]->Current()->Invoke({.request = v1::DescribeRequest(), .reply = reply}));
  Holdings holdings{.jobs = reply.jobs_size(), .memory = reply.memory_used()};
  for (const v1::JobSummary& job : reply.jobs()) {
    holdings.step = std::max(holdings.step, job.step());
    holdings.parameters += job.parameters();
    holdings.spilled += job.spilled();
    holdings.unreplicated += job.unreplicated_bytes();
  }
  return holdings;
}

StepOptions Plain(double max_grad_norm) {
  return {.groups = {{.lr = 0.1, .weight_decay = 0}}, .max_grad_norm = max_grad_norm};
}

testing::AssertionResult Near(const Values& actual, const Values& expected, double tolerance,
                              double floor) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <=
          tolerance * std::max(std::abs(expected[i]), floor))) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

void OnRanks(JobOptions options, int ranks, const std::function<void(const JobOptions&)>& body) {
  std::promise<std::string> promise;
  const std::shared_future<std::string> join_info = promise.get_future();
  std::vector<std::future<void>> threads;
  options.ranks = ranks;
  for (options.rank = 0; options.rank < ranks; ++options.rank) {
    options.broadcast = [&promise, join_info, rank = options.rank](const std::string& bytes) {
      if (rank == 0) promise.set_value(bytes);
      return join_info.get();
    };
    threads.push_back(std::async(std::launch::async, body, options));
  }
  for (std::future<void>& thread : threads) thread.get();
}

Trainer::Trainer(JobOptions options) : job_(Job::Open(std::move(options)).value()) {
  ThrowIfError(PullAll());
}

absl::Status Trainer::PullAll() {
  std::vector<Buffer> buffers;
  for (const TensorSpec& spec : job_->tensors()) {
    const auto id = static_cast<int>(buffers.size());
    weights_.try_emplace(id, spec.dtype, spec.shape.at(0));
    buffers.push_back({id, weight(id).data()});
  }
  return job_->Pull(buffers, /*guard=*/false).Wait();
}

absl::Status Trainer::Load(const std::string& folder) {
  FARSTEP_RETURN_IF_ERROR(job_->Load(folder).status());
  return PullAll();
}

void Trainer::AddModel() {
  Add("large", Values(7 * kChunkElements / 2, 1));
  Add("small", {1, 2, 3}, Dtype::kFp32);
  Add("empty", {});
}

void Trainer::Train(int steps) {
  for (int i = 0; i < steps; ++i) {
    const int64_t step = job_->progress().step;
    std::map<int, Values> gradients;
    for (const auto& [tensor, weights] : weights_) {
      Values& gradient = gradients[tensor] = Values(weights.size());
      for (int64_t at = 0; at < weights.size(); ++at) gradient[at] = (at + 5 * step) % 13 - 6;
    }
    StepOptions options = Plain(/*max_grad_norm=*/1);
    options.state = "after step " + std::to_string(step + 1);
    ThrowIfError(Step(gradients, options).status());
  }
}

int Trainer::Add(const std::string& name, const Values& weights, Dtype dtype) {
  return Add({name, {std::ssize(weights)}, dtype}, weights);
}

int Trainer::Add(const TensorSpec& spec) { return Add(spec, Values(spec.shape.at(0), 1)); }

int Trainer::Add(const TensorSpec& spec, const Values& weights) {
  const int id = job_->Add({spec}).value()[0];
  weights_.try_emplace(id, spec.dtype, weights);
  const Buffer buffer{id, weight(id).data()};
  ThrowIfError(job_->AdoptEdits({&buffer, 1}).Wait());
  return id;
}

absl::StatusOr<StepResult> Trainer::Step(const std::map<int, Values>& gradients,
                                         const StepOptions& options) {
  std::deque<kernels::Array> arrays;
  std::vector<Parameter> parameters;
  for (const auto& [tensor, values] : gradients) {
    arrays.emplace_back(weight(tensor).dtype(), values);
    parameters.push_back({tensor, tensor % static_cast<int>(options.groups.size()),
                          weight(tensor).data(), arrays.back().data()});
  }
  return job_->Step(parameters, options);
}

absl::Status Trainer::Push(int tensor, const Values& gradient, bool sum,
                           std::optional<Region> region) {
  kernels::Array array(weight(tensor).dtype(), gradient);
  const Buffer buffer{tensor, array.data(), region};
  return job_->Push({&buffer, 1}, sum).Wait();
}

absl::StatusOr<StepResult> Trainer::Commit(const std::vector<Update>& updates,
                                           const StepOptions& options) {
  return job_->Commit(updates, options);
}

Values Undisturbed(int steps) {
  const Cluster cluster(Wire::kInProcess, 1);
  Trainer trainer(cluster.Options());
  trainer.AddModel();
  trainer.Train(steps);
  return trainer.ReadAll();
}

Values Trainer::Read(State state, int tensor) {
  std::vector<float> values(weight(tensor).size());
  const Buffer buffer{tensor, values.data()};
  ThrowIfError(job_->Read(state, {&buffer, 1}).Wait());
  return {values.begin(), values.end()};
}

Values Trainer::ReadAll() {
  Values all;
  const std::vector<TensorSpec> specs = job_->tensors();
  for (const auto& [tensor, weights] : weights_) {
    for (const StateArray& array : LayoutOf(client::ToWire(specs[tensor])).arrays()) {
      const Values values = Read(client::FromWire(array.field), tensor);
      all.insert(all.end(), values.begin(), values.end());
    }
  }
  return all;
}

}  // namespace farstep
