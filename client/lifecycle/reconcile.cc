#include "client/lifecycle/reconcile.h"

#include <algorithm>
#include <set>
#include <utility>

#include "client/coordination/step_calls.h"

namespace farstep::client {
namespace {

template <typename... Args>
absl::Status CannotResume(const ServerGroup& server_group, fmt::format_string<Args...> why,
                          Args&&... args) {
  return Error(absl::StatusCode::kDataLoss, "job {} cannot be resumed: {}",
               Quoted(server_group.options().name), fmt::format(why, std::forward<Args>(args)...));
}

absl::Status CheckUsable(ServerGroup& server_group, const std::vector<v1::AttachReply>& replies,
                         const v1::AttachReply& newest) {
  const v1::Progress& progress = newest.record().progress();
  if (progress.loading()) {
    return CannotResume(server_group,
                        "its last trainer stopped while loading state into it; remove it with "
                        "`farstep job rm`, and load that state again");
  }
  constexpr const char* kAdvice = "remove it with `farstep job rm`, and load a checkpoint";
  if (const std::string& where = server_group.join_info().view().divergence(); !where.empty()) {
    return CannotResume(server_group, "{}; {}", Printable(where), kAdvice);
  }
  if (newest.record().states_elsewhere()) {
    return CannotResume(server_group, "the servers that had its ranks' states are gone; {}",
                        kAdvice);
  }
  for (int server = 0; server < server_group.size(); ++server) {
    // On a server that was behind, they belong to the commit that has just been replayed.
    if (!replies[server].uncommitted_writes() || replies[server].version() != newest.version()) {
      continue;
    }
    return CannotResume(server_group,
                        "its last trainer stopped after step {} while editing weights or writing "
                        "state, and server {} holds changes that no step committed; {}",
                        progress.step(), server_group.client(server).address(), kAdvice);
  }
  return absl::OkStatus();
}

}  // namespace

Pairs PairsOf(const std::vector<v1::AttachReply>& replies) {
  Pairs pairs;
  std::set<uint64_t> versions;
  for (const v1::AttachReply& reply : replies) {
    if (!versions.insert(reply.version()).second) continue;
    for (int id = 0; id < reply.record().progress().tensor_steps_size(); ++id) {
      AddPairs(reply.tensors(id), pairs);
    }
  }
  return pairs;
}

absl::StatusOr<v1::JobState> Reconcile(ServerGroup& server_group,
                                       const std::vector<v1::AttachReply>& replies) {
  const v1::AttachReply& newest =
      *std::ranges::max_element(replies, {}, [](const v1::AttachReply& reply) {
        return std::pair(reply.version(), !reply.record().states_elsewhere());
      });
  bool replay = false;
  for (const int server : server_group.Live()) {
    const v1::AttachReply& reply = replies[server];
    if (reply.version() == newest.version()) continue;
    if (reply.version() + 1 != newest.version() || !reply.sealed() ||
        reply.attempt() != newest.record_attempt()) {
      return Error(absl::StatusCode::kDataLoss, "server {} is at version {}, and another at {}",
                   server_group.client(server).address(), reply.version(), newest.version());
    }
    replay = true;
  }
  if (newest.record().states_elsewhere()) return CheckUsable(server_group, replies, newest);
  if (replay) {
    v1::CommitRequest request;
    *request.mutable_record() = newest.record();
    server_group.attempt = newest.record_attempt();
    FARSTEP_RETURN_IF_ERROR(CommitAll(server_group, request).status());
  }
  server_group.attempt =
      std::ranges::max_element(replies, {}, &v1::AttachReply::attempt)->attempt();
  FARSTEP_RETURN_IF_ERROR(
      server_group.Broadcast<v1::DiscardReply>(v1::DiscardRequest(), server_group.timeout())
          .status());
  FARSTEP_RETURN_IF_ERROR(CheckUsable(server_group, replies, newest));

  v1::JobState job_state;
  job_state.set_attempt(server_group.attempt + 1);
  job_state.set_version(newest.version());
  *job_state.mutable_progress() = newest.record().progress();
  *job_state.mutable_rank_states() = newest.record().rank_states();
  // Tensors that no commit counts may be half seeded.
  for (int id = 0; id < job_state.progress().tensor_steps_size(); ++id) {
    *job_state.add_tensors() = newest.tensors(id);
  }
  return job_state;
}

}  // namespace farstep::client
