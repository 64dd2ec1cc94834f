#include "common/protocol/error_detail.h"

#include "common/base/status.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

absl::Status TimeoutOfRanks(uint32_t first, uint32_t count) {
  v1::ErrorDetail detail;
  detail.set_reason(v1::REASON_WAIT_TIMEOUT);
  for (uint32_t rank = first; rank < first + count; ++rank) detail.add_ranks(rank);
  return WithDetail(absl::DeadlineExceededError(std::string(300, 'x')), detail);
}

TEST(ErrorDetailTest, ItSurvivesAPlaceAndOtherWords) {
  const absl::Status status = At("rank 0", Reworded(TimeoutOfRanks(7, 1), "too late"));
  EXPECT_FAILS(status, kDeadlineExceeded, "rank 0: too late");
  EXPECT_EQ(ReasonOf(status), v1::REASON_WAIT_TIMEOUT);
  ASSERT_EQ(DetailOf(status).ranks_size(), 1);
  EXPECT_EQ(DetailOf(status).ranks(0), 7);
}

TEST(ErrorDetailTest, WordsAloneGiveNoReason) {
  EXPECT_FAILS(Busy("full"), kUnavailable, "the server is busy: full");
  EXPECT_EQ(ReasonOf(Busy("full")), v1::REASON_BUSY);
  EXPECT_EQ(ReasonOf(absl::UnavailableError(Busy("full").message())), v1::REASON_UNSPECIFIED);
  EXPECT_EQ(WithReason(absl::OkStatus(), v1::REASON_BUSY), absl::OkStatus());
}

TEST(ErrorDetailTest, GrpcDetailsHoldAsManyRanksAsAServerLists) {
  EXPECT_EQ(FromGrpcDetails(ToGrpcDetails(TimeoutOfRanks(3072, 1024))).ranks_size(), 1024);
}

TEST(ErrorDetailTest, GrpcDetailsAreLeftOutIfThereAreNoneOrTheyWouldOverflowTheTrailers) {
  EXPECT_EQ(ToGrpcDetails(absl::NotFoundError("gone")), "");
  EXPECT_EQ(ToGrpcDetails(Busy(std::string(4000, 'x'))), "");
  EXPECT_EQ(FromGrpcDetails("\xff not a message").reason(), v1::REASON_UNSPECIFIED);
}

}  // namespace
}  // namespace farstep
