// The exchanges that the Python package makes through a job.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/coordinated_job.h"
#include "common/base/status.h"
#include "common/protocol/endpoint.h"
#include "farstep/v1/optimizer.pb.h"
#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep::client {
namespace {

absl::StatusOr<std::string> JoinNotes(const std::vector<std::string>& notes) {
  return absl::StrJoin(notes, "+");
}

// Describes itself as the released server does.
class WithoutRankSets final : public Endpoint {
 public:
  explicit WithoutRankSets(std::shared_ptr<Endpoint> server) : server_(std::move(server)) {}

  absl::Status Invoke(const Call& call) override {
    if (const auto* meet = dynamic_cast<const v1::MeetRequest*>(&call.request)) {
      EXPECT_TRUE(meet->among().empty());
      EXPECT_EQ(meet->role(), v1::ROLE_UNSPECIFIED);
    }
    absl::Status status = server_->Invoke(call);
    if (auto* reply = dynamic_cast<v1::DescribeReply*>(&call.reply)) {
      reply->clear_rank_sets();
      reply->clear_replicates();
    }
    return status;
  }
  int Lanes() const override { return server_->Lanes(); }

 private:
  const std::shared_ptr<Endpoint> server_;
};

TEST(CoordinatorTest, AStageExchangesNotesOverGrpcWhileAnotherWaitsToStep) {
  const Cluster cluster(Wire::kGrpc, 1);
  OnRanks(cluster.Options(), 3, [](const JobOptions& options) {
    const auto job = CoordinatedJob::Open(options).value();
    const std::string own = std::to_string(options.rank);
    EXPECT_EQ(job->Exchange("count", {0, 1, 2}, own, JoinNotes).value(), "0+1+2");
    for (int round = 0; options.rank > 0 && round < 3; ++round) {
      EXPECT_EQ(job->Exchange("count", {1, 2}, own, JoinNotes).value(), "1+2");
    }
    EXPECT_OK(job->Commit({}, Plain()));
  });
}

TEST(CoordinatorTest, ARankWithAnotherPurposeIsNamedOnAll) {
  const Cluster cluster(Wire::kInProcess, 1);
  OnRanks(cluster.Options(), 3, [](const JobOptions& options) {
    const auto job = CoordinatedJob::Open(options).value();
    const absl::Status status =
        job->Exchange(options.rank == 2 ? "save" : "load", {}, "", JoinNotes).status();
    job->Abort(MessageOf(status));
    using enum absl::StatusCode;
    EXPECT_TRUE(HasCode(status, options.rank == 0 ? kFailedPrecondition : kAborted,
                        "rank 2 did not come to load, but to save"));
  });
}

TEST(CoordinatorTest, AnOlderServerServesAllRanksAndIsRefusedForSome) {
  const Cluster cluster(Wire::kInProcess, 1);
  JobOptions older = cluster.Options();
  older.connect = [connect = older.connect](const std::string& address) {
    return std::make_shared<WithoutRankSets>(connect(address));
  };
  OnRanks(older, 3, [](const JobOptions& options) {
    const auto job = CoordinatedJob::Open(options).value();
    EXPECT_EQ(job->Exchange("count", {0, 1, 2}, "x", JoinNotes).value(), "x+x+x");
    if (options.rank == 0) return;
    EXPECT_FAILS(job->Exchange("count", {1, 2}, "x", JoinNotes), kFailedPrecondition, "upgrade it");
  });
}

}  // namespace
}  // namespace farstep::client
