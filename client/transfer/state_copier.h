#ifndef FARSTEP_CLIENT_TRANSFER_STATE_COPIER_H_
#define FARSTEP_CLIENT_TRANSFER_STATE_COPIER_H_

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/shard.h"
#include "client/cluster/server_group.h"

namespace farstep::client {

// Calls for bulk work on a job's state, which may run beside its steps. It keeps the servers and
// the stamps that the server group had when it was made. Thread-safe.
class StateCopier {
 public:
  // One of several that run at once. It should end soon once the batch has failed.
  struct Task {
    int queue;
    std::function<absl::Status(const Batch&)> run;
  };

  // `cancelled` may be empty. It is polled by the thread that waits in RunAll.
  StateCopier(ServerGroup& server_group, std::function<bool()> cancelled);

  int size() const { return static_cast<int>(stamps_.size()); }
  Clock::duration timeout() const { return timeout_; }
  StateCopier WithTimeout(Clock::duration timeout) const;
  const ServerClient& client(int server) const { return *clients_[server]; }

  // Each queue's tasks start in order, a few at a time, which keeps a disk busy.
  absl::Status RunAll(const std::vector<Task>& tasks) const;

  // Adds the stamp and a deadline.
  template <typename Request>
  absl::Status Send(int server, Request request, google::protobuf::Message& reply,
                    const Batch& batch, ByteSpans payload = {},
                    std::function<absl::Status(const ByteSpans&)> deliver = nullptr,
                    bool oversized = false) const {
    if constexpr (requires { request.stamp(); }) *request.mutable_stamp() = stamps_[server];
    return clients_[server]->Invoke({.request = request,
                                     .reply = reply,
                                     .payload = std::move(payload),
                                     .deliver = std::move(deliver),
                                     .deadline = Clock::now() + timeout_,
                                     .cancelled = [&] { return batch.failed(); },
                                     .oversized = oversized});
  }

  // As ServerGroup::AskEach.
  template <typename Reply, typename Request>
  absl::StatusOr<std::vector<absl::StatusOr<Reply>>> AskEach(const Request& request) const {
    std::vector<absl::StatusOr<Reply>> answers(size(), Reply());
    FARSTEP_RETURN_IF_ERROR(OnEach([&](int server, const Batch& batch) {
      const absl::Status status = UnlessGivenUp(Send(server, request, *answers[server], batch));
      if (!status.ok()) answers[server] = status;
      return absl::OkStatus();
    }));
    return answers;
  }

  // For a server that is to copy chunks of the server group's version from this one.
  v1::FetchRequest FetchFrom(int server) const;

  // Reads from a snapshot, and thaws what it has read, or else from the server group's version.
  absl::Status Read(int server, const checkpoint::Run& run, uint64_t snapshot,
                    std::span<std::byte> to, const Batch& batch) const;
  absl::Status Write(int server, const checkpoint::Run& run, checkpoint::Bytes from,
                     const Batch& batch) const;
  absl::Status Thaw(int server, const checkpoint::Run& run, uint64_t snapshot,
                    const Batch& batch) const;
  // Renews an operator's snapshot on the servers that answer at once.
  void Renew(uint64_t snapshot, double lease) const;
  // Ends the snapshot on the servers that answer at once. On the others its lease runs out.
  void Thaw(uint64_t snapshot) const;
  // Tells those servers whether the snapshot has become a checkpoint.
  void ReportSave(uint64_t snapshot, bool saved) const;

  // Whether every server sees the file. Warns if one has the folder's path under its --data-dir,
  // and yet does not.
  absl::StatusOr<bool> AllSee(const checkpoint::Folder& folder, const std::string& file,
                              bool write) const;

 private:
  absl::Status OnEach(const ServerGroup::Task& task) const;
  template <typename Reply, typename Request>
  void Tell(const Request& request) const;

  ServerClients clients_;
  std::vector<v1::Stamp> stamps_;
  uint64_t version_;
  Clock::duration timeout_;
  std::function<bool()> cancelled_;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_TRANSFER_STATE_COPIER_H_
