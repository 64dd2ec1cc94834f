#include "server/transport/admission_control.h"

#include <deque>
#include <numeric>

#include "tests/statuses.h"

namespace farstep::server {
namespace {

constexpr int64_t kFrame = kMaxPayloadBytes;

class Rig {
 public:
  explicit Rig(const TrafficLimits& limits) : admission(limits) {}

  // On a connection of its own, unless one is given.
  absl::StatusOr<bool> Enter(const std::string& caller, std::string connection = "",
                             std::function<void()> invite = nullptr) {
    if (connection.empty()) connection = std::to_string(permits.size());
    absl::StatusOr<bool> result =
        admission.Enter(permits.emplace_back(), connection, caller, invite);
    if (!result.ok()) admission.Leave(permits.back());
    return result;
  }

  absl::StatusOr<bool> Ask(const std::string& caller) {
    return Enter(caller, "", [this, index = permits.size()] { invited.push_back(index); });
  }

  // Enters calls of `bytes` until one is refused, and counts them.
  int Fill(const std::string& caller, int64_t bytes = kFrame) {
    int count = 0;
    for (; Enter(caller).ok(); ++count) admission.Charge(permits.back(), bytes);
    return count;
  }

  AdmissionControl admission;
  std::deque<AdmissionControl::Permit> permits;
  std::vector<size_t> invited;
};

TEST(AdmissionControlTest, AConnectionHasALimitWhateverItsCallers) {
  Rig rig({.calls_per_connection = 2});
  ASSERT_OK(rig.Enter("a", "one"));
  ASSERT_OK(rig.Enter("b", "one"));
  EXPECT_FAILS(rig.Enter("c", "one"), kUnavailable, "limit of 2 calls");
  EXPECT_OK(rig.Enter("a", "two"));
  rig.admission.Leave(rig.permits[0]);
  EXPECT_OK(rig.Enter("c", "one"));
}

TEST(AdmissionControlTest, ACallerGetsTwoThirdsOfTheCallsThatOthersLeave) {
  Rig rig({.calls = 90});
  EXPECT_EQ(rig.Fill("a", 0), 60);
  EXPECT_FAILS(rig.Ask("a"), kUnavailable, "has 60 calls, which is its share of 90");
  EXPECT_EQ(rig.Fill("b", 0), 20);
}

TEST(AdmissionControlTest, TheLargestJobFitsInItsShare) {
  Rig rig({});
  for (int i = 0; i < 2 * kMaxRanks; ++i) {  // Holds and Meets.
    ASSERT_TRUE(rig.Ask("job").value());
    rig.admission.Charge(rig.permits.back(), 100);
  }
  for (int i = 0; i < 7 * kMaxRanks; ++i) ASSERT_OK(rig.Ask("job"));  // The other lanes.
}

TEST(AdmissionControlTest, CallersThatStallNeverPassTheLimitAndManyAreNeededToReachIt) {
  Rig rig({});
  std::vector<int> frames;
  while (const int count = rig.Fill(std::to_string(frames.size()))) frames.push_back(count);
  EXPECT_EQ(frames[0], 64);
  EXPECT_EQ(frames[1], 48);
  EXPECT_EQ(frames.size(), 20);
  EXPECT_EQ(std::reduce(frames.begin(), frames.end()) * kFrame, kMaxBytesInFlight);
}

TEST(AdmissionControlTest, ALargeMessageCountsInFull) {
  Rig rig({.bytes = 16 * kFrame});
  EXPECT_EQ(rig.Fill("a", 8 * kFrame), 1);
  EXPECT_FAILS(rig.Enter("a"), kUnavailable, "has 32.0 MiB in flight");
  EXPECT_EQ(rig.Fill("b"), 2);
}

TEST(AdmissionControlTest, WaitingCallersTakeTurns) {
  Rig rig({.bytes = kFrame});
  ASSERT_TRUE(rig.Ask("a").value());
  for (const char* caller : {"a", "a", "a", "b", "b"}) ASSERT_FALSE(rig.Ask(caller).value());
  rig.admission.Charge(rig.permits[0], 0);
  for (size_t i = 0; i < 5; ++i) {
    ASSERT_EQ(rig.invited.size(), i + 1);
    rig.admission.Leave(rig.permits[rig.invited[i]]);
  }
  EXPECT_EQ(rig.invited, (std::vector<size_t>{1, 4, 2, 5, 3}));
}

TEST(AdmissionControlTest, WaitingHasALimitAndAWithdrawnCallIsNotInvited) {
  Rig rig({.waiting_calls = 3, .bytes = kFrame});
  for (int i = 0; i < 3; ++i) ASSERT_OK(rig.Ask("a"));
  EXPECT_FAILS(rig.Ask("a"), kUnavailable, "has 2 calls waiting");
  EXPECT_FALSE(rig.admission.Withdraw(rig.permits[0]));
  EXPECT_TRUE(rig.admission.Withdraw(rig.permits[1]));
  rig.admission.Leave(rig.permits[1]);
  rig.admission.Leave(rig.permits[0]);
  EXPECT_EQ(rig.invited, std::vector<size_t>{2});
}

TEST(AdmissionControlTest, ACallThatWasWithdrawnEarlyDoesNotEnter) {
  AdmissionControl admission({});
  AdmissionControl::Permit permit;
  EXPECT_FALSE(admission.Withdraw(permit));
  EXPECT_FAILS(admission.Enter(permit, "one", "a"), kCancelled, "");
  admission.Leave(permit);
}

}  // namespace
}  // namespace farstep::server
