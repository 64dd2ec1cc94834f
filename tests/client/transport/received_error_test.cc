#include "client/transport/received_error.h"

#include "common/protocol/error_detail.h"
#include "tests/statuses.h"

namespace farstep::client {
namespace {

using absl::StatusCode;

absl::Status WithoutDetail(StatusCode code, const std::string& message) {
  return ReceivedError(static_cast<int>(code), message, {});
}

TEST(ReceivedErrorTest, TheReleasedServersWordsGiveTheirReasons) {
  EXPECT_EQ(ReasonOf(WithoutDetail(StatusCode::kUnavailable, "the server is busy: no room")),
            v1::REASON_BUSY);
  EXPECT_EQ(ReasonOf(WithoutDetail(StatusCode::kDeadlineExceeded, "timed out waiting for rank 1")),
            v1::REASON_WAIT_TIMEOUT);
  EXPECT_EQ(ReasonOf(WithoutDetail(StatusCode::kNotFound, "the server has restarted, and so on")),
            v1::REASON_RESTARTED);
  const v1::ErrorDetail moved =
      DetailOf(WithoutDetail(StatusCode::kNotFound, "the job has moved to a:1,b:2"));
  EXPECT_EQ(moved.reason(), v1::REASON_MOVED);
  EXPECT_EQ(std::vector(moved.servers().begin(), moved.servers().end()),
            (std::vector<std::string>{"a:1", "b:2"}));
}

TEST(ReceivedErrorTest, GrpcsOwnErrorsAreNotTakenForRefusals) {
  const absl::Status reset = WithoutDetail(StatusCode::kResourceExhausted, "Received RST_STREAM");
  EXPECT_FAILS(reset, kUnavailable, "receive buffers are full");
  EXPECT_EQ(ReasonOf(reset), v1::REASON_BUSY);
  EXPECT_FAILS(WithoutDetail(StatusCode::kUnknown, "Stream removed"), kUnavailable, "removed");
  EXPECT_EQ(ReasonOf(WithoutDetail(StatusCode::kUnavailable, "DNS resolution failed for a:1")),
            v1::REASON_UNRESOLVED);
  EXPECT_EQ(ReasonOf(WithoutDetail(StatusCode::kDeadlineExceeded, "Deadline Exceeded")),
            v1::REASON_UNSPECIFIED);
}

TEST(ReceivedErrorTest, ADetailOutranksTheWords) {
  v1::ErrorDetail detail;
  detail.set_reason(v1::REASON_RESTARTED);
  const auto code = static_cast<int>(StatusCode::kNotFound);
  EXPECT_EQ(ReasonOf(ReceivedError(code, "the job has moved to a:1", detail)),
            v1::REASON_RESTARTED);
}

}  // namespace
}  // namespace farstep::client
