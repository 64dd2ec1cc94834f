// $FARSTEP_SCHEDULES is the number of schedules, and $FARSTEP_FIRST_SCHEDULE the first seed. A
// single one shows its log.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "common/base/log.h"
#include "tests/simulation/schedule.h"
#include "tests/simulation/scheduler.h"

namespace farstep::simulation {
namespace {

int FromEnvironment(const char* name, int otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets it.
  return value == nullptr ? otherwise : std::stoi(value);
}

int running_seed = 0;

void NameSeed(int signal) {
  std::fprintf(stderr, "CRASHED: seed %d\n", running_seed);  // NOLINT(bugprone-signal-handler)
  std::signal(signal, SIG_DFL);
}

class SimulationTest : public testing::Test {
 protected:
  SimulationTest() { SetLeastSeverity(Severity::kSilent); }

  // Of the first schedule that fails.
  std::string FailureWith(Planted planted) {
    for (uint64_t seed = 1; seed <= 2000; ++seed) {
      const absl::Status status = RunSchedule(seed, counts, planted);
      if (!status.ok()) return std::string(status.message());
    }
    return "";
  }

  Counts counts;
};

TEST_F(SimulationTest, EveryScheduleEndsAsARunWithoutFaultsDoes) {
  const int first = FromEnvironment("FARSTEP_FIRST_SCHEDULE", 1);
  const int count = FromEnvironment("FARSTEP_SCHEDULES", 500);
  if (count == 1) SetLeastSeverity(Severity::kInfo);
  for (const int signal : {SIGSEGV, SIGABRT}) std::signal(signal, NameSeed);
  for (running_seed = first; running_seed < first + count; ++running_seed) {
    const absl::Status status = RunSchedule(running_seed, counts);
    EXPECT_TRUE(status.ok()) << status;
  }
  for (const auto& [event, times] : counts) fmt::print("{:9} {}\n", times, event);
  if (count < 500) return;
  EXPECT_EQ(counts.size(), 16);
  for (const auto& [event, times] : counts) EXPECT_GT(times, 0) << event;
}

TEST_F(SimulationTest, ASeedDecidesWhichThreadRunsWhen) {
  const auto trace_of = [&](uint64_t seed) {
    EXPECT_TRUE(RunSchedule(seed, counts).ok());
    return Trace();
  };
  for (uint64_t seed = 1; seed <= 10; ++seed) {
    const uint64_t trace = trace_of(seed);
    EXPECT_NE(trace_of(seed + 100), trace);
    EXPECT_EQ(trace_of(seed), trace) << "seed " << seed;
  }
}

TEST_F(SimulationTest, ItFindsAResumeThatTrustsALoneCopy) {
  EXPECT_THAT(FailureWith(Planted::kLoneCopyTrusted),
              testing::ContainsRegex("two histories|though step [0-9]+ was taken"));
}

TEST_F(SimulationTest, ItFindsAServerThatWasGivenUpOnWithoutARecord) {
  EXPECT_THAT(FailureWith(Planted::kRecordLost),
              testing::ContainsRegex("two histories|though step [0-9]+ was taken"));
}

}  // namespace
}  // namespace farstep::simulation
