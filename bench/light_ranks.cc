// Many ranks in one process, with a model of many tiny tensors, so that only their control messages
// count. They share their connections, as the ranks of one node would its link. Only rank 1 pushes
// gradients, but all propose every tensor. bench/control_plane.py runs it.
//
//   light_ranks FIRST_RANK COUNT RANKS REPLICAS STATE_BYTES TENSORS STEPS SERVER...
//
// Rank 0 prints what the others need to join, which they read. It prints a line after each step.

#include <future>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "client/transport/transport_selector.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "farstep/job.h"

namespace farstep {
namespace {

// With 73 processes on a few cores, a server may wait seconds for one while the ranks connect.
constexpr double kFailover = 30;

struct Model {
  int state_bytes = 0;
  int tensors = 0;
  int steps = 0;
};

absl::Status RunRank(const JobOptions& options, const Model& model) {
  FARSTEP_ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, Job::Open(options));
  std::vector<TensorSpec> specs(model.tensors);
  for (int id = 0; id < model.tensors; ++id)
    specs[id] = {fmt::format("t{}", id), {1}, Dtype::kFp32};
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<int> ids, job->Add(specs));
  float gradient = 1;
  std::vector<Buffer> gradients;
  std::vector<Update> updates;
  for (const int id : ids) {
    gradients.push_back({id, &gradient});
    updates.push_back({id});
  }
  for (int step = 0; step < model.steps; ++step) {
    // A rank that has dropped a gradient reports it as one that has pushed it does.
    FARSTEP_RETURN_IF_ERROR(job->DropGradients(ids));
    if (options.rank == 1) job->Push(gradients, /*sum=*/false);
    std::string state = fmt::format("{} {}", options.rank, step);
    state.resize(model.state_bytes, '.');
    FARSTEP_RETURN_IF_ERROR(job->Commit(updates, {.state = std::move(state)}).status());
    if (options.rank == 0) std::cout << step << '\n' << std::flush;
  }
  return job->Close(/*remove=*/false);
}

absl::Status RunRanks(const std::vector<std::string>& arguments) {
  const int first = std::stoi(arguments.at(0));
  const Model model{std::stoi(arguments.at(4)), std::stoi(arguments.at(5)),
                    std::stoi(arguments.at(6))};
  JobOptions options{.servers = {arguments.begin() + 7, arguments.end()},
                     .ranks = std::stoi(arguments.at(2)),
                     .transport = Transport::kGrpc,
                     .replicas = std::stoi(arguments.at(3)),
                     .failover = kFailover};
  std::string join_info;
  if (first == 0) {
    options.broadcast = [](const std::string& bytes) {
      std::cout << absl::BytesToHexString(bytes) << '\n' << std::flush;
      return bytes;
    };
  } else {
    std::cin >> join_info;
    options.broadcast = [&](const std::string&) { return absl::HexStringToBytes(join_info); };
    FARSTEP_ASSIGN_OR_RETURN(const Connector connect, client::MakeConnector({}));
    std::map<std::string, std::shared_ptr<Endpoint>> shared;
    for (const std::string& server : options.servers) shared[server] = connect(server);
    options.connect = [shared](const std::string& server) { return shared.at(server); };
  }
  std::vector<std::future<absl::Status>> ranks;
  for (options.rank = first; options.rank < first + std::stoi(arguments.at(1)); ++options.rank) {
    ranks.push_back(std::async(std::launch::async, RunRank, options, model));
  }
  absl::Status status;
  for (auto& rank : ranks) status.Update(rank.get());
  return status;
}

}  // namespace
}  // namespace farstep

int main(int argc, char** argv) {
  farstep::SetLeastSeverity(farstep::Severity::kWarning);
  const absl::Status status = farstep::RunRanks({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
