#include "server/job/barrier.h"

#include "common/protocol/limits.h"
#include "tests/statuses.h"

namespace farstep::server {
namespace {

using Notes = std::vector<std::string>;

v1::MeetRequest Request(uint32_t rank, uint64_t round, const std::string& note = "") {
  v1::MeetRequest request;
  request.set_rank(rank);
  request.set_round(round);
  request.set_note(note);
  return request;
}

// Empty while the round is incomplete.
absl::StatusOr<Notes> Heard(const Barrier& barrier, uint32_t rank, uint64_t round) {
  v1::MeetReply reply;
  const absl::StatusOr<bool> complete = barrier.Collect(Request(rank, round), reply);
  if (!complete.ok()) return complete.status();
  EXPECT_EQ(*complete, !reply.notes().empty());
  return Notes(reply.notes().begin(), reply.notes().end());
}

TEST(BarrierTest, OnceAllHaveComeTheLeaderHearsAllAndTheOthersHearTheLeader) {
  Barrier barrier(3);
  ASSERT_OK(barrier.Arrive(Request(2, 0, "c")));
  ASSERT_OK(barrier.Arrive(Request(0, 0, "a")));
  EXPECT_EQ(Heard(barrier, 2, 0).value(), Notes{});
  ASSERT_OK(barrier.Arrive(Request(1, 0, "b")));
  EXPECT_EQ(Heard(barrier, 0, 0).value(), (Notes{"a", "b", "c"}));
  EXPECT_EQ(Heard(barrier, 2, 0).value(), Notes{"a"});
}

TEST(BarrierTest, ARepeatCountsOnceAndIsAnsweredDuringTheNextRound) {
  Barrier barrier(2);
  ASSERT_OK(barrier.Arrive(Request(0, 0, "a")));
  ASSERT_OK(barrier.Arrive(Request(0, 0, "again")));
  EXPECT_EQ(barrier.Missing(), "rank 1");
  ASSERT_OK(barrier.Arrive(Request(1, 0)));
  ASSERT_OK(barrier.Arrive(Request(0, 1, "next")));
  ASSERT_OK(barrier.Arrive(Request(1, 0)));
  EXPECT_EQ(Heard(barrier, 1, 0).value(), Notes{"a"});
  EXPECT_EQ(barrier.Missing(), "rank 1");
}

TEST(BarrierTest, RoundsOutOfTurnAreRefused) {
  Barrier barrier(1);
  EXPECT_FAILS(barrier.Arrive(Request(0, 1)), kFailedPrecondition, "before meeting 0 ends");
  ASSERT_OK(barrier.Arrive(Request(0, 0)));
  ASSERT_OK(barrier.Arrive(Request(0, 1)));
  EXPECT_FAILS(Heard(barrier, 0, 0), kFailedPrecondition, "meeting 0 is over");
}

TEST(BarrierTest, NamesTheMissingRanksAndShortensALongList) {
  Barrier few(4);
  for (const uint32_t rank : {0, 2}) ASSERT_OK(few.Arrive(Request(rank, 0)));
  EXPECT_EQ(few.Missing(), "ranks 1, 3");
  Barrier many(100);
  ASSERT_OK(many.Arrive(Request(0, 0)));
  EXPECT_TRUE(many.Missing().ends_with("31, 32 and 67 more")) << many.Missing();
}

TEST(BarrierTest, ARankThatLeftFailsTheFirstRoundThatItMisses) {
  Barrier barrier(2);
  ASSERT_OK(barrier.Arrive(Request(0, 0, "a")));
  barrier.Leave(0, "out of data");
  EXPECT_FALSE(barrier.EveryoneLeft());
  ASSERT_OK(barrier.Arrive(Request(1, 0)));
  EXPECT_EQ(Heard(barrier, 1, 0).value(), Notes{"a"});
  ASSERT_OK(barrier.Arrive(Request(1, 1)));
  EXPECT_FAILS(Heard(barrier, 1, 1), kAborted, "rank 0 has left the job: out of data");
  barrier.Leave(1, "");
  EXPECT_TRUE(barrier.EveryoneLeft());
}

TEST(BarrierTest, NotesThatWouldNotFitInOneReplyAreRefused) {
  Barrier barrier(2);
  const std::string half(kMaxMessageBytes / 2, 'x');
  ASSERT_OK(barrier.Arrive(Request(0, 0, half)));
  EXPECT_FAILS(barrier.Arrive(Request(1, 0, half)), kInvalidArgument, "notes");
  EXPECT_EQ(barrier.Missing(), "rank 1");
}

}  // namespace
}  // namespace farstep::server
