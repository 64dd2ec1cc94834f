#include "server/job/barrier.h"

#include "common/protocol/limits.h"
#include "tests/statuses.h"

namespace farstep::server {
namespace {

using Notes = std::vector<std::string>;
using RankList = std::vector<uint32_t>;

v1::MeetRequest Request(uint32_t rank, uint64_t round, const std::string& note = "",
                        const RankList& among = {}) {
  v1::MeetRequest request;
  request.set_rank(rank);
  request.set_round(round);
  request.set_note(note);
  request.mutable_among()->Add(among.begin(), among.end());
  return request;
}

std::string MissingOfAll(const Barrier& barrier) { return NameRanks(barrier.Missing({})); }

// Empty while the round is incomplete.
absl::StatusOr<Notes> Heard(const Barrier& barrier, uint32_t rank, uint64_t round,
                            const RankList& among = {}) {
  v1::MeetReply reply;
  const absl::StatusOr<bool> complete = barrier.Collect(Request(rank, round, "", among), reply);
  if (!complete.ok()) return complete.status();
  EXPECT_EQ(*complete, !reply.notes().empty());
  return Notes(reply.notes().begin(), reply.notes().end());
}

v1::MeetRequest As(v1::Role role, uint32_t rank, uint64_t round, const std::string& note = "") {
  v1::MeetRequest request = Request(rank, round, note);
  request.set_role(role);
  return request;
}

TEST(BarrierTest, AProposerHearsTheDecisionInOneCallAndTheFirstRankEachSharedPartOnce) {
  Barrier barrier(3);
  v1::MeetReply reply;
  for (const uint32_t rank : {1, 2}) {
    v1::MeetRequest proposal = As(v1::ROLE_PROPOSE, rank, 0, "own");
    proposal.set_shared("same");
    proposal.set_state(std::to_string(rank));
    EXPECT_FALSE(barrier.Arrive(proposal).value());
  }
  EXPECT_TRUE(barrier.Arrive(As(v1::ROLE_GATHER, 0, 0)).value());
  EXPECT_FALSE(barrier.Collect(As(v1::ROLE_PROPOSE, 1, 0), reply).value());
  EXPECT_EQ(NameRanks(barrier.Missing(As(v1::ROLE_PROPOSE, 1, 0))), "rank 0");
  ASSERT_TRUE(barrier.Collect(As(v1::ROLE_GATHER, 0, 0), reply).value());
  EXPECT_EQ(Notes(reply.shared().begin(), reply.shared().end()), (Notes{"", "same", ""}));
  EXPECT_EQ(barrier.States(), (Notes{"", "1", "2"}));

  EXPECT_TRUE(barrier.Arrive(As(v1::ROLE_DECIDE, 0, 0, "go")).value());
  barrier.Leave(0, "it is done");
  reply.Clear();
  ASSERT_TRUE(barrier.Collect(As(v1::ROLE_PROPOSE, 1, 0), reply).value());
  EXPECT_EQ(reply.notes(0), "go");
}

TEST(BarrierTest, AStandbyJoinsInAtAnyRoundAndALateDecisionChangesNothing) {
  Barrier barrier(2);
  ASSERT_OK(barrier.Arrive(As(v1::ROLE_DECIDE, 0, 7, "seventh")));
  EXPECT_FALSE(barrier.Arrive(As(v1::ROLE_DECIDE, 0, 6, "sixth")).value());
  v1::MeetReply reply;
  ASSERT_OK(barrier.Arrive(As(v1::ROLE_PROPOSE, 1, 7)));
  ASSERT_TRUE(barrier.Collect(As(v1::ROLE_PROPOSE, 1, 7), reply).value());
  EXPECT_EQ(reply.notes(0), "seventh");
  ASSERT_OK(barrier.Arrive(As(v1::ROLE_PROPOSE, 1, 9)));
  EXPECT_TRUE(barrier.Arrive(As(v1::ROLE_GATHER, 0, 9)).value());
  EXPECT_FAILS(barrier.Arrive(As(v1::ROLE_DECIDE, 1, 9)), kInvalidArgument, "the others propose");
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
  EXPECT_EQ(MissingOfAll(barrier), "rank 1");
  ASSERT_OK(barrier.Arrive(Request(1, 0)));
  ASSERT_OK(barrier.Arrive(Request(0, 1, "next")));
  ASSERT_OK(barrier.Arrive(Request(1, 0)));
  EXPECT_EQ(Heard(barrier, 1, 0).value(), Notes{"a"});
  EXPECT_EQ(MissingOfAll(barrier), "rank 1");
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
  EXPECT_EQ(MissingOfAll(few), "ranks 1, 3");
  Barrier many(100);
  ASSERT_OK(many.Arrive(Request(0, 0)));
  EXPECT_TRUE(MissingOfAll(many).ends_with("31, 32 and 67 more")) << MissingOfAll(many);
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
  EXPECT_EQ(MissingOfAll(barrier), "rank 1");
}

TEST(BarrierTest, EachSetOfRanksMeetsApartWithItsOwnFirstRankAndRounds) {
  Barrier barrier(4);
  const RankList stage = {1, 3};
  ASSERT_OK(barrier.Arrive(Request(0, 0, "all")));
  ASSERT_OK(barrier.Arrive(Request(1, 0, "b", stage)));
  EXPECT_EQ(barrier.Missing(Request(1, 0, "", stage)), RankList{3});
  ASSERT_OK(barrier.Arrive(Request(3, 0, "d", stage)));
  EXPECT_EQ(Heard(barrier, 1, 0, stage).value(), (Notes{"b", "d"}));
  EXPECT_EQ(Heard(barrier, 3, 0, stage).value(), Notes{"b"});
  EXPECT_EQ(MissingOfAll(barrier), "ranks 1, 2, 3");
}

TEST(BarrierTest, ASetMissesOnlyItsOwnRanksThatHaveLeft) {
  Barrier barrier(4);
  const RankList stage = {1, 3};
  ASSERT_OK(barrier.Arrive(Request(1, 0, "", stage)));
  barrier.Leave(0, "done");
  EXPECT_EQ(Heard(barrier, 1, 0, stage).value(), Notes{});
  barrier.Leave(3, "out of data");
  EXPECT_FAILS(Heard(barrier, 1, 0, stage), kAborted, "rank 3 has left the job: out of data");
}

TEST(BarrierTest, MalformedSetsAreRefused) {
  Barrier barrier(4);
  EXPECT_FAILS(barrier.Arrive(Request(0, 0, "", {1, 2})), kInvalidArgument, "not among");
  for (const RankList& set : {RankList{2, 1}, RankList{1, 1}, RankList{1, 4}}) {
    EXPECT_FAILS(barrier.Arrive(Request(1, 0, "", set)), kInvalidArgument, "ascending");
  }
}

TEST(BarrierTest, ManySetsCannotTakeMemoryWithoutLimit) {
  constexpr uint32_t kRanks = 64;
  Barrier crowded(kRanks);
  for (uint32_t pair = 0; pair < kMaxSetsPerRank * kRanks / 2; ++pair) {
    ASSERT_OK(crowded.Arrive(Request(pair % 32, 0, "", {pair % 32, 32 + pair / 32})));
  }
  EXPECT_FAILS(crowded.Arrive(Request(0, 0, "", {0, 1})), kInvalidArgument, "members in all");

  Barrier wordy(kRanks);
  const std::string note(kMaxMessageBytes * 3 / 4, 'x');
  for (uint64_t round = 0; round < 3; ++round)
    ASSERT_OK(wordy.Arrive(Request(0, round, note, {0})));
  ASSERT_OK(wordy.Arrive(Request(1, 0, note, {1})));
  EXPECT_FAILS(wordy.Arrive(Request(2, 0, note, {2})), kInvalidArgument, "notes");
}

}  // namespace
}  // namespace farstep::server
