#include "server/job/publisher.h"

#include <algorithm>
#include <thread>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/error_detail.h"
#include "kernels/random_bits.h"
#include "server/job/await.h"
#include "server/store/frame.h"

namespace farstep::server {
namespace {

// A reader's frame waits until the trainers have not pulled for the first, but for no longer than
// the second. Their replies leave by the same link.
constexpr std::chrono::milliseconds kTrainersQuiet{20};
constexpr std::chrono::milliseconds kLongestGivingWay{100};

// Weights that are copied at once still lie in the cache when they are coded.
constexpr int64_t kElementsPerCopy = kChunkElements;

uint64_t EditionOf(uint64_t version, bool average) {
  return version == 0 ? 0 : kernels::ExtendKey(version, average ? 1 : 0) | 1;
}

// The pulls that bring all that the tensors publish.
std::vector<v1::PullRequest> PlanPulls(const Tensors& tensors) {
  std::vector<v1::PullRequest> pulls;
  for (const v1::Field field : {v1::FIELD_WEIGHT, v1::FIELD_AVERAGE_WEIGHT}) {
    int64_t elements = kElementsPerCopy;
    for (size_t id = 0; id < tensors.size(); ++id) {
      const StoredTensor& tensor = *tensors[id];
      if (!IsPublished(tensor.spec) || (field != v1::FIELD_WEIGHT && !tensor.spec.average()))
        continue;
      for (const auto& chunk : tensor.chunks) {
        if (elements >= kElementsPerCopy || pulls.back().pieces_size() == kMaxPiecesPerFrame) {
          pulls.emplace_back().set_field(field);
          elements = 0;
        }
        v1::Piece& piece = *pulls.back().add_pieces();
        piece.set_tensor(id);
        piece.set_chunk(chunk->index);
        elements += chunk->data.size();
      }
    }
  }
  return pulls;
}

}  // namespace

// One version on its way, as its copiers share it.
struct Publisher::Copying {
  int copy;
  uint64_t id;
  uint64_t base;
  std::shared_ptr<const Tensors> tensors;
  std::vector<v1::PullRequest> pulls;
  std::atomic<size_t> next = 0;
  // The publisher's mutex guards these two.
  int copiers = 0;
  absl::Status status;
};

bool Publisher::IsRepeat(const v1::Publication& publication) const {
  const MutexLock lock(mutex_);
  return publication.number() <= last_.number();
}

bool Publisher::Uses(const StoredTensor& tensor) const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(versions_, [&](const Version& version) {
    return version.tensors && tensor.id < version.tensors->size();
  });
}

int Publisher::ChooseReplaced() const {
  const Clock::time_point now = Clock::now();
  const auto worth = [&](const Version& version) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return std::tuple(version.stage != Stage::kEmpty,
                      readers_.IsLeased(version.publication.id(), now),
                      version.publication.number());
  };
  return static_cast<int>(std::ranges::min_element(versions_, {}, worth) - versions_.begin());
}

void Publisher::Begin(const v1::Publication& publication, int64_t step, const Tensors& tensors) {
  if (publication.id() == 0 || IsRepeat(publication)) return;
  if (std::ranges::any_of(tensors, [](const auto& tensor) { return NeedsCopies(*tensor); })) {
    return LogWarning("step {} is not published: its memory has not been admitted", step);
  }
  const MutexLock lock(mutex_);
  const auto copying = std::make_shared<Copying>();
  copying->copy = ChooseReplaced();
  copying->id = publication.id();
  copying->base = last_.id();
  copying->tensors = std::make_shared<const Tensors>(tensors);
  copying->pulls = PlanPulls(tensors);

  last_.set_id(publication.id());
  last_.set_number(publication.number());
  last_.set_step(step);
  Version& version = versions_[copying->copy];
  leases_lost_ += readers_.EndLeases(version.publication.id());
  version = {last_, Stage::kCopying, false, copying->tensors};
  current_ = true;

  absl::Status queued;
  const size_t wanted = std::clamp<size_t>(copying->pulls.size(), 1, copiers_.count());
  while (queued.ok() && std::cmp_less(copying->copiers, wanted)) {
    queued = copiers_.Add([this, copying] { RunCopier(*copying); });
    if (queued.ok()) ++copying->copiers;
  }
  copying_ = copying->copiers > 0;
  if (!copying_) {
    LogWarning("step {} is not published: {}", step, MessageOf(queued));
    version = {};
  }
  changed_.NotifyAll();
}

void Publisher::RunCopier(Copying& copying) {
  absl::Status status;
  for (size_t i = 0; status.ok() && (i = copying.next++) < copying.pulls.size();) {
    status = CopyFrame(copying, copying.pulls[i]);
  }
  {
    const MutexLock lock(mutex_);
    copying.status.Update(status);
    if (--copying.copiers > 0) return;
    if (copying.status.ok() && ended_.ok()) {
      versions_[copying.copy].stage = Stage::kWhole;
    } else {
      if (ended_.ok()) LogWarning("a step is not published: {}", MessageOf(copying.status));
      versions_[copying.copy] = {};
    }
    copying_ = false;
    changed_.NotifyAll();
  }
  owner_.copied();
}

absl::Status Publisher::CopyFrame(const Copying& copying, const v1::PullRequest& request) {
  const bool average = request.field() == v1::FIELD_AVERAGE_WEIGHT;
  // Within the process, each piece is one part.
  const auto store = [&](const ByteSpans& parts) {
    for (int i = 0; i < request.pieces_size(); ++i) {
      const StoredTensor& tensor = *(*copying.tensors)[request.pieces(i).tensor()];
      tensor.Find(request.pieces(i).chunk())
          ->published->Of(average)
          .Store(copying.copy, EditionOf(copying.id, average), EditionOf(copying.base, average),
                 parts[i]);
    }
    return absl::OkStatus();
  };
  v1::PullReply reply;
  return owner_.pull(request, {.request = request, .reply = reply, .deliver = store});
}

void Publisher::Withdraw() {
  const MutexLock lock(mutex_);
  for (Version& version : versions_) version.withdrawn = true;
  current_ = false;
  changed_.NotifyAll();
}

std::vector<v1::Publication> Publisher::Offered() const {
  std::vector<v1::Publication> offered;
  for (const Version& version : versions_) {
    if (version.stage == Stage::kEmpty || version.withdrawn) continue;
    offered.emplace_back(version.publication)
        .set_current(current_ && version.publication.id() == last_.id());
  }
  std::ranges::sort(offered, {}, &v1::Publication::number);
  return offered;
}

absl::Status Publisher::LostLease() const {
  return WithReason(
      OutOfOrder("the version that was being read is gone{}. A job keeps two; read it again, and "
                 "if that recurs, read faster or publish less often",
                 last_.id() == 0 ? "" : fmt::format(", and step {} is the newest", last_.step())),
      v1::REASON_LEASE_LOST);
}

absl::StatusOr<const Publisher::Version*> Publisher::Find(uint64_t id) const {
  FARSTEP_RETURN_IF_ERROR(ended_);
  for (const Version& version : versions_) {
    if (version.stage != Stage::kEmpty && version.publication.id() == id) return &version;
  }
  return LostLease();
}

absl::Status Publisher::Follow(const v1::FollowRequest& request, v1::FollowReply& reply,
                               const Call& call) {
  if (!(request.wait() >= 0 && request.wait() <= 60)) {
    return Invalid("a reader may wait for 0 to 60 seconds, not {}", request.wait());
  }
  const MutexLock lock(mutex_);
  readers_.Heard(request.reader(), Clock::now());
  const Clock::time_point until = Clock::now() + Seconds(request.wait());
  std::vector<v1::Publication> offered;
  FARSTEP_RETURN_IF_ERROR(AwaitReady(
      mutex_, changed_, ended_, call,
      [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        offered = Offered();
        return (offered.empty() ? 0 : offered.back().id()) != request.seen() ||
               Clock::now() >= until;
      },
      [] { return "a version to be published"; }));
  reply.mutable_publications()->Add(offered.begin(), offered.end());
  reply.set_joined_since(JoinedSince());
  reply.set_view(view_);
  return absl::OkStatus();
}

absl::Status Publisher::Lease(const v1::LeaseRequest& request, v1::LeaseReply& reply,
                              const Call& call) {
  std::shared_ptr<const Tensors> tensors;
  {
    const MutexLock lock(mutex_);
    if (request.release()) {
      readers_.Release(request.reader().id(), request.publication());
      if (request.publication() == 0) readers_.Remove(request.reader().id());
      return absl::OkStatus();
    }
    if (JoinedSince() && !request.list_tensors()) return absl::OkStatus();
    FARSTEP_RETURN_IF_ERROR(AwaitReady(
        mutex_, changed_, ended_, call,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
          FARSTEP_ASSIGN_OR_RETURN(const Version* version, Find(request.publication()));
          readers_.Lease(request.reader(), version->publication, Clock::now());
          tensors = version->tensors;
          return version->stage == Stage::kWhole;
        },
        [] { return "the version to be copied"; }));
  }
  if (!request.list_tensors()) return absl::OkStatus();
  for (const auto& tensor : *tensors) *reply.add_tensors() = tensor->spec;
  return absl::OkStatus();
}

void Publisher::GiveWayToTrainers() const {
  for (const Clock::time_point latest = Clock::now() + kLongestGivingWay;;) {
    const Clock::time_point until = std::min(latest, trainers_pulled_.load() + kTrainersQuiet);
    if (Clock::now() >= until) return;
    std::this_thread::sleep_until(until);
  }
}

absl::Status Publisher::Pull(const v1::PullRequest& request, v1::PullReply& reply,
                             const Call& call) {
  if (request.field() != v1::FIELD_WEIGHT && request.field() != v1::FIELD_AVERAGE_WEIGHT) {
    return Invalid("a published version has only weights and their average");
  }
  GiveWayToTrainers();
  std::shared_ptr<const Tensors> tensors;
  {
    const MutexLock lock(mutex_);
    FARSTEP_ASSIGN_OR_RETURN(const Version* version, Find(request.publication()));
    if (version->stage != Stage::kWhole) return OutOfOrder("the version has not been leased");
    readers_.Lease(request.reader(), version->publication, Clock::now());
    tensors = version->tensors;
  }
  FARSTEP_ASSIGN_OR_RETURN(const Frame frame,
                           Frame::Resolve(request.field(), request.pieces(), *tensors));
  std::vector<std::byte> payload;
  payload.reserve(frame.bytes());
  for (const Frame::Entry& entry : frame.entries()) {
    const v1::Tensor& spec = entry.tensor->spec;
    if (!IsPublished(spec)) return Invalid("tensor {} is not published", Quoted(spec.name()));
    const bool average = request.field() == v1::FIELD_AVERAGE_WEIGHT && spec.average();
    const uint64_t edition = EditionOf(request.publication(), average);
    const std::optional<int64_t> delta_bytes = entry.chunk->published->Of(average).Read(
        edition, entry.wire->delta() ? entry.wire->held() : 0, entry.piece, payload);
    if (!delta_bytes) {
      const MutexLock lock(mutex_);
      return LostLease();
    }
    reply.add_editions(edition);
    reply.add_delta_bytes(*delta_bytes);
  }
  bytes_read_ += std::ssize(payload);
  return call.deliver({payload});
}

void Publisher::Summarize(v1::JobSummary& summary) const {
  const MutexLock lock(mutex_);
  const std::vector<v1::Publication> offered = Offered();
  summary.mutable_publications()->Add(offered.begin(), offered.end());
  readers_.List(Clock::now(), summary);
  summary.set_reader_bytes(bytes_read_);
  summary.set_leases_lost(leases_lost_);
}

std::vector<std::shared_ptr<const Tensors>> Publisher::End(absl::Status reason) {
  const MutexLock lock(mutex_);
  ended_ = std::move(reason);
  std::vector<std::shared_ptr<const Tensors>> freed;
  for (Version& version : versions_) freed.push_back(std::exchange(version, {}).tensors);
  changed_.NotifyAll();
  return freed;
}

}  // namespace farstep::server
