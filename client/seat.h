#ifndef FARSTEP_CLIENT_SEAT_H_
#define FARSTEP_CLIENT_SEAT_H_

#include <memory>
#include <optional>

#include "client/catalog.h"
#include "client/council.h"
#include "client/leader.h"
#include "client/mover.h"

namespace farstep::client {

// One rank's place in a job: what it knows of it, and its ways to the servers and the other ranks.
// Not thread-safe.
struct Seat {
  explicit Seat(JobOptions given) : options(std::move(given)) {}

  // Joins the fleet's job, and returns the fleet that it had before. No transfer is under way.
  std::unique_ptr<Fleet> Take(std::unique_ptr<Fleet> next, Leader::States states);

  // Only the leader's has the ranks' states.
  v1::Standing standing() const;
  // Its first tensors are the catalog's, perhaps with other placements.
  absl::Status Adopt(const v1::Standing& standing);
  absl::Status Apply(const v1::Verdict& verdict);
  void NextAttempt();

  JobOptions options;
  bool networked = false;  // Addresses are real ones, and not those of the caller's own `connect`.
  Catalog catalog;
  Gpus gpus{options};
  std::unique_ptr<Fleet> fleet;
  std::optional<Mover> mover;
  std::optional<Council> council;
  std::optional<Leader> leader;  // On rank 0.
  v1::Progress progress;
};

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_SEAT_H_
