#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/log.h"
#include "common/base/mutex.h"
#include "common/base/resources.h"
#include "common/base/status.h"
#include "common/net/ucx/library.h"
#include "common/protocol/limits.h"

namespace farstep::ucx {
namespace {

constexpr unsigned kMessageId = 0;
constexpr auto kUnavailable = absl::StatusCode::kUnavailable;
// Less than it takes UCX to fail the endpoint itself.
constexpr std::chrono::seconds kTimeToWireUp{20};

// Begins each active message's header. A head that is too long for one takes several, in order,
// and the last has the payload.
struct Prefix {
  std::array<char, kKeyBytes> key;
  uint64_t call;
  uint32_t offset;
  uint32_t total;
};

// UCX 1.13 has no query for an endpoint's lanes, only lines, which 1.22 still prints, such as
// "# lane[1]: 3:tcp/lo.0 md[1] -> ... rma_bw#0".
std::string LanesOf(const Library& ucx, ucp_ep_h endpoint) {
  std::array<char, 8192> text{};
  if (FILE* stream = fmemopen(text.data(), text.size() - 1, "w")) {
    ucx.ucp_ep_print_info(endpoint, stream);
    fclose(stream);
  }
  return text.data();
}

std::string TransportOf(const std::string& lanes) {
  std::set<std::string> bulk;
  std::set<std::string> messages;
  for (const absl::string_view line : absl::StrSplit(lanes, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (words.size() < 3 || !words[1].starts_with("lane[")) continue;
    const std::string lane = words[2].substr(words[2].find(':') + 1);
    const std::string device = lane.substr(0, lane.rfind('.'));
    if (absl::StrContains(line, "rma_bw")) bulk.insert(device);
    if (std::ranges::count(words, "am") > 0) messages.insert(device);
  }
  return "ucx " + absl::StrJoin(bulk.empty() ? messages : bulk, "+");
}

// From Join on, one thread makes every call on the worker. The others hand it operations, and wait.
class Worker final : public Session, private Driven {
 public:
  Worker(const Library& ucx, std::shared_ptr<ucp_context> context, std::shared_ptr<Drivers> drivers,
         Inbox inbox)
      : ucx_(ucx),
        context_(std::move(context)),
        drivers_(std::move(drivers)),
        inbox_(std::move(inbox)) {}

  ~Worker() override {
    if (worker_ == nullptr) return;
    Close();
    if (!finished_) Finish();
  }

  absl::Status Start() {
    FARSTEP_RETURN_IF_ERROR(CheckSpareDescriptors(kSpareDescriptors));
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    FARSTEP_RETURN_IF_ERROR(
        ucx_.Check(ucx_.ucp_worker_create(context_.get(), &params, &worker_), "make a worker"));
    ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS |
                                               UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    FARSTEP_RETURN_IF_ERROR(
        ucx_.Check(ucx_.ucp_worker_query(worker_, &attributes), "give a worker's address"));
    address_.assign(reinterpret_cast<char*>(attributes.address), attributes.address_length);
    ucx_.ucp_worker_release_address(worker_, attributes.address);
    if (attributes.max_am_header <= sizeof(Prefix)) {
      return ucx_.Check(UCS_ERR_UNSUPPORTED, "send active messages on these devices");
    }
    head_room_ = attributes.max_am_header - sizeof(Prefix);

    const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                       UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                       UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                         .id = kMessageId,
                                         .cb = &Worker::OnMessage,
                                         .arg = this};
    FARSTEP_RETURN_IF_ERROR(
        ucx_.Check(ucx_.ucp_worker_set_am_recv_handler(worker_, &handler), "take messages"));
    return ucx_.Check(ucx_.ucp_worker_get_efd(worker_, &events_), "wait for events");
  }

  const std::string& address() const override { return address_; }
  const std::string& transport_name() const override { return transport_name_; }

  absl::Status Join(const std::string& address, const std::string& key) override {
    if (address.empty() || key.size() != kKeyBytes)
      return Invalid("UCX needs an address and a key");
    FARSTEP_RETURN_IF_ERROR(CheckSpareDescriptors(kSpareDescriptors));
    const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                               UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                               UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                 .address = reinterpret_cast<const ucp_address_t*>(address.data()),
                                 .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                 .err_handler = {&Worker::OnFailure, this}};
    // On the caller's thread, since over TCP it waits for the connection.
    FARSTEP_RETURN_IF_ERROR(
        ucx_.Check(ucx_.ucp_ep_create(worker_, &params, &endpoint_),
                   "join the two ends (compare their UCX_TLS and UCX_NET_DEVICES)"));
    key.copy(key_.emplace().data(), kKeyBytes);
    const std::string lanes = LanesOf(ucx_, endpoint_);
    transport_name_ = TransportOf(lanes);
    fragile_ = absl::StrContains(lanes, ":ud_");
    wire_by_ = Clock::now() + kTimeToWireUp;
    SetDriven(true);
    absl::Status added = drivers_->Add(*this, events_);
    if (!added.ok()) SetDriven(false);
    return added;
  }

  absl::Status Flush(const GiveUp& give_up) override {
    FARSTEP_RETURN_IF_ERROR(Perform(give_up, [&] {
      const ucp_request_param_t params{};
      return ucx_.ucp_ep_flush_nbx(endpoint_, &params);
    }));
    wired_ = true;
    return absl::OkStatus();
  }

  absl::Status Send(uint64_t call, const std::string& head, std::span<const std::byte> payload,
                    const GiveUp& give_up, const std::function<void()>& enter_gpu) override {
    size_t offset = 0;
    do {
      const Prefix prefix{key_.value_or(Key()), call, static_cast<uint32_t>(offset),
                          static_cast<uint32_t>(head.size())};
      const std::string header = std::string(reinterpret_cast<const char*>(&prefix), sizeof(prefix))
                                     .append(head, offset, head_room_);
      offset += head_room_;
      const auto data = payload.first(offset < head.size() ? 0 : payload.size());
      const ucp_request_param_t params{
          .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
          .flags = data.empty() ? UCP_AM_SEND_FLAG_EAGER : UCP_AM_SEND_FLAG_RNDV,
          .memory_type = enter_gpu && !data.empty() ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
      FARSTEP_RETURN_IF_ERROR(Perform(give_up, [&] {
        if (enter_gpu) enter_gpu();
        return ucx_.ucp_am_send_nbx(endpoint_, kMessageId, header.data(), header.size(),
                                    data.data(), data.size(), &params);
      }));
    } while (offset < head.size());
    return absl::OkStatus();
  }

  absl::Status Receive(const Message& message, std::byte* to, const GiveUp& give_up) override {
    return Perform(give_up, [&] {
      offers_.erase(message.offer);
      const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};
      return ucx_.ucp_am_recv_data_nbx(worker_, message.offer, to, message.payload_bytes, &params);
    });
  }

  void Decline(const Message& message) override {
    if (message.offer == nullptr) return;
    Perform(absl::OkStatus, [&] {
      offers_.erase(message.offer);
      ucx_.ucp_am_data_release(worker_, message.offer);
      return nullptr;
    }).IgnoreError();
  }

  void Stop() override { Fail(absl::UnavailableError("the UCX connection was closed")); }

  void Close() override {
    Stop();
    const MutexLock lock(mutex_);
    while (driven_) ended_.Wait(mutex_);
  }

  absl::Status status() const override {
    const MutexLock lock(mutex_);
    return status_;
  }

 private:
  using Key = std::array<char, kKeyBytes>;

  struct Operation {
    std::function<ucs_status_ptr_t()> start;
    void* request = nullptr;
    bool succeeded = false;  // Guarded by the mutex.
    CondVar changed;
  };
  using Operations = std::vector<std::shared_ptr<Operation>>;

  absl::Status Perform(const GiveUp& give_up, std::function<ucs_status_ptr_t()> start) {
    const auto operation = std::make_shared<Operation>();
    operation->start = std::move(start);
    absl::Status failure;
    for (bool queued = false; failure.ok(); queued = true) {
      {
        const MutexLock lock(mutex_);
        if (!queued && status_.ok()) {
          queue_.push_back(operation);
          ucx_.ucp_worker_signal(worker_);
        }
        if (!operation->succeeded && status_.ok()) {
          operation->changed.WaitUntil(mutex_, Clock::now() + kPollInterval);
        }
        if (operation->succeeded) return absl::OkStatus();
        failure = status_;
      }
      if (failure.ok()) failure = give_up();
    }
    Close();
    return failure;
  }

  void Fail(const absl::Status& reason) {
    const MutexLock lock(mutex_);
    if (!status_.ok()) return;
    status_ = reason;
    ucx_.ucp_worker_signal(worker_);
  }

  void SetDriven(bool driven) {
    const MutexLock lock(mutex_);
    driven_ = driven;
    ended_.NotifyAll();
  }

  static void OnFailure(void* self, ucp_ep_h, ucs_status_t status) {
    auto& worker = *static_cast<Worker*>(self);
    worker.Fail(worker.ucx_.Check(status, "reach its peer", kUnavailable));
  }

  static ucs_status_t OnMessage(void* self, const void* header, size_t header_bytes, void* data,
                                size_t bytes, const ucp_am_recv_param_t* params) {
    auto& worker = *static_cast<Worker*>(self);
    Prefix prefix;
    if (header_bytes < sizeof(prefix)) return UCS_OK;
    std::memcpy(&prefix, header, sizeof(prefix));
    if (prefix.key != worker.key_ || !worker.status().ok()) return UCS_OK;

    std::string& head = worker.heads_[prefix.call];
    const bool offered = (params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    if (prefix.offset != head.size() || prefix.total > kMaxHeadBytes || bytes > kMaxPayloadBytes ||
        offered != (bytes > 0) || worker.heads_.size() > kMaxCallsPerConnection) {
      worker.Fail(absl::UnavailableError("a UCX message is malformed"));
      return UCS_OK;
    }
    head.append(static_cast<const char*>(header) + sizeof(prefix), header_bytes - sizeof(prefix));
    if (head.size() < prefix.total) return UCS_OK;
    Message message{prefix.call, std::move(head), static_cast<int64_t>(bytes),
                    offered ? data : nullptr};
    worker.heads_.erase(prefix.call);
    if (offered) worker.offers_.insert(data);
    worker.inbox_(std::move(message));
    return offered ? UCS_INPROGRESS : UCS_OK;
  }

  // True once it has ended.
  bool Advance(Operation& operation) {
    if (operation.start) operation.request = std::exchange(operation.start, nullptr)();
    const bool pending = UCS_PTR_IS_PTR(operation.request);
    const ucs_status_t status = pending ? ucx_.ucp_request_check_status(operation.request)
                                        : UCS_PTR_STATUS(operation.request);
    if (status == UCS_INPROGRESS) return false;
    if (pending) ucx_.ucp_request_free(operation.request);
    if (status != UCS_OK) Fail(ucx_.Check(status, "finish a transfer", kUnavailable));
    const MutexLock lock(mutex_);
    operation.succeeded = status == UCS_OK;
    operation.changed.NotifyOne();
    return true;
  }

  State Drive() override {
    if (!wired_ && Clock::now() > wire_by_) {
      Fail(ucx_.Check(UCS_ERR_TIMED_OUT, "reach its peer", kUnavailable));
    }
    // Arming consumes a signal, so the queue is read after that.
    const bool armed = std::exchange(idle_, false) && ucx_.ucp_worker_arm(worker_) == UCS_OK;
    Operations added;
    {
      const MutexLock lock(mutex_);
      if (!status_.ok()) return State::kStopped;
      added.swap(queue_);
    }
    if (armed && added.empty()) return State::kIdle;
    running_.insert(running_.end(), added.begin(), added.end());
    idle_ = ucx_.ucp_worker_progress(worker_) == 0 && added.empty();
    AdvanceAll();
    return State::kBusy;
  }

  void AdvanceAll() {
    std::erase_if(running_, [&](const auto& operation) { return Advance(*operation); });
  }

  void Finish() override {
    // UCX 1.13 aborts the process if it closes a datagram lane with a wire-up message still queued.
    // No payload has been offered yet, and a worker that nobody drives does nothing.
    if (fragile_ && !wired_) {
      LogWarning("a UCX connection has ended before it was set up, so its worker cannot be freed");
      std::ignore = new std::shared_ptr(context_);
    } else {
      Destroy();
    }
    finished_ = true;
    SetDriven(false);
  }

  void Destroy() {
    for (void* offer : offers_) ucx_.ucp_am_data_release(worker_, offer);
    if (endpoint_ != nullptr) {
      const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};
      running_.push_back(std::make_shared<Operation>());
      running_.back()->request = ucx_.ucp_ep_close_nbx(endpoint_, &params);
    }
    // Closing fails the operations, which takes no word from the peer.
    for (const auto end = Clock::now() + kPollInterval; !running_.empty() && Clock::now() < end;) {
      ucx_.ucp_worker_progress(worker_);
      AdvanceAll();
    }
    for (const auto& operation : running_) ucx_.ucp_request_free(operation->request);
    ucx_.ucp_worker_destroy(worker_);
  }

  const Library& ucx_;
  const std::shared_ptr<ucp_context> context_;
  const std::shared_ptr<Drivers> drivers_;
  const Inbox inbox_;
  // Set by Start or Join, and constant afterwards.
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  int events_ = -1;
  size_t head_room_ = 0;
  std::optional<Key> key_;
  std::string address_;
  std::string transport_name_;
  // The thread's own.
  std::map<uint64_t, std::string> heads_;  // Those that are not whole yet, by call.
  std::set<void*> offers_;
  Operations running_;
  bool idle_ = false;
  bool finished_ = false;
  bool fragile_ = false;
  Clock::time_point wire_by_ = Clock::time_point::max();

  std::atomic<bool> wired_ = false;

  mutable Mutex mutex_;
  CondVar ended_;
  Operations queue_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool driven_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> StartSession(const Library& ucx,
                                                      std::shared_ptr<ucp_context> context,
                                                      std::shared_ptr<Drivers> drivers,
                                                      Session::Inbox inbox) {
  auto worker =
      std::make_shared<Worker>(ucx, std::move(context), std::move(drivers), std::move(inbox));
  FARSTEP_RETURN_IF_ERROR(worker->Start());
  return worker;
}

}  // namespace farstep::ucx
