#include "client/errands.h"

#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/beacon.h"
#include "client/convert.h"
#include "client/discovery.h"
#include "client/relocation.h"
#include "common/log.h"

namespace farstep::client {

absl::StatusOr<v1::Report> Errands::Convene(const std::string& purpose, const Work& work) {
  v1::Proposal proposal;
  proposal.mutable_errand()->set_purpose(purpose);
  proposal.mutable_errand()->set_pushed(seat_.mover->HasPushed());
  const auto roll_call = [&](std::span<const v1::Proposal> all) -> absl::StatusOr<v1::Verdict> {
    pushed_ = false;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank].errand().purpose() != purpose) {
        return OutOfOrder("rank {} has not come to {}, which all ranks must", rank, purpose);
      }
      pushed_ |= all[rank].errand().pushed();
    }
    return v1::Verdict();
  };
  FARSTEP_RETURN_IF_ERROR(seat_.council->Exchange(proposal, roll_call).status());

  Fleet& fleet = *seat_.fleet;
  const Topic topic{&fleet.link(0), fleet.Stamp(0),
                    fmt::format("errand {:x} {}", fleet.ticket().epoch().id(), ++count_)};
  v1::Verdict verdict;
  if (seat_.leader) {
    std::optional<Beacon> beacon;
    if (seat_.options.ranks > 1) beacon.emplace(topic, fleet.timeout());
    absl::StatusOr<v1::Report> report = work();
    if (beacon) beacon->Finish(report.status());
    FARSTEP_ASSIGN_OR_RETURN(*verdict.mutable_report(), std::move(report));
  } else {
    FARSTEP_RETURN_IF_ERROR(fleet.OnFirst(1, [&](int, const Batch& batch) {
      const auto result = topic.Follow(fleet.timeout(), [&] { return batch.failed(); });
      return result.ok() ? At("rank 0", FromWire(*result)) : result.status();
    }));
  }
  FARSTEP_ASSIGN_OR_RETURN(verdict,
                           seat_.council->Exchange(proposal, [&](auto) { return verdict; }));
  return std::move(*verdict.mutable_report());
}

absl::StatusOr<v1::Report> Errands::Run(const std::string& purpose, const Work& work) {
  FARSTEP_ASSIGN_OR_RETURN(v1::Report report, Convene(purpose, work));
  if (report.has_standing()) FARSTEP_RETURN_IF_ERROR(seat_.Adopt(report.standing()));
  return report;
}

absl::StatusOr<v1::Report> Errands::Move(const std::vector<std::string>& servers) {
  Successor successor;
  const auto build = [&]() -> absl::Status {
    FARSTEP_RETURN_IF_ERROR(CheckServers(servers, /*parse=*/true));
    if (pushed_) return OutOfOrder("gradients have been pushed; move between step() and backward");
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> found,
                             seat_.networked ? DiscoverAll(servers, seat_.options) : servers);
    FARSTEP_ASSIGN_OR_RETURN(successor, BuildSuccessor(seat_, found));
    return absl::OkStatus();
  };
  absl::StatusOr<v1::Report> report = Convene("move the job", [&]() -> absl::StatusOr<v1::Report> {
    const absl::Status status = build();
    if (absl::IsCancelled(status)) return status;
    if (!status.ok())
      *successor.report.mutable_refusal() = ToWire(At("the job has not moved", status));
    return successor.report;
  });
  if (!report.ok() && successor.fleet) successor.fleet->Abandon();
  if (!report.ok() || !report->has_successor()) return report;

  if (!seat_.leader) successor.fleet = std::make_unique<Fleet>(seat_.options, report->successor());
  predecessor_ = seat_.Take(std::move(successor.fleet), report->standing().rank_states());
  move_ = std::move(successor.move);
  FARSTEP_RETURN_IF_ERROR(seat_.fleet->Hold());
  FARSTEP_RETURN_IF_ERROR(seat_.Adopt(report->standing()));
  // The ranks meet in the new job, so that none is still listening to the old one when it ends.
  v1::Proposal join;
  join.set_join(true);
  bool switching = false;
  const absl::Status status = seat_.council
                                  ->Exchange(join,
                                             [&](auto) -> absl::StatusOr<v1::Verdict> {
                                               switching = true;
                                               FARSTEP_RETURN_IF_ERROR(FinishMove());
                                               return v1::Verdict();
                                             })
                                  .status();
  if (!status.ok() && seat_.leader && !switching) seat_.fleet->Abandon();
  if (!seat_.leader) predecessor_.reset();
  FARSTEP_RETURN_IF_ERROR(status);
  return report;
}

absl::Status Errands::FinishMove() {
  if (!predecessor_) return absl::OkStatus();
  FARSTEP_RETURN_IF_ERROR(Switch(*predecessor_, *seat_.fleet, move_));
  predecessor_.reset();
  return absl::OkStatus();
}

absl::Status Errands::Grant(const v1::Wish& wish) {
  const std::vector servers(wish.move_to().begin(), wish.move_to().end());
  if (!seat_.leader) return Move(servers).status();
  // A link of its own, since the fleet's goes with the move.
  const std::string address = seat_.fleet->link(0).address();
  Link link(address, seat_.options.connect(address));
  const v1::Stamp stamp = seat_.fleet->Stamp(0);
  FARSTEP_RETURN_IF_ERROR((Topic{&link, stamp, kWishTopic}.Post("", seat_.fleet->timeout())));
  Beacon beacon({&link, stamp, wish.topic()}, seat_.fleet->timeout());
  const absl::StatusOr<v1::Report> report = Move(servers);
  const absl::Status result = report.ok() ? FromWire(report->refusal()) : report.status();
  beacon.Finish(result);
  LogWarning("an operator has asked to move the job to {}: {}",
             Printable(absl::StrJoin(servers, ",")), result.ok() ? "done" : MessageOf(result));
  return report.status();
}

}  // namespace farstep::client
