#include "checkpoint/view_log.h"

#include <filesystem>
#include <fstream>

#include "tests/client/cluster.h"
#include "tests/statuses.h"

namespace farstep::checkpoint {
namespace {

v1::View Numbered(uint64_t number) {
  v1::View view;
  view.set_number(number);
  return view;
}

TEST(ViewLogTest, OfTwoTrainersOnlyOneRecordsTheNextView) {
  const Scratch series;
  ViewLog first(series.path(), 7);
  EXPECT_FALSE(first.ReadNewest().value());
  ASSERT_OK(first.Append(Numbered(1)));
  ViewLog second(series.path(), 7);
  EXPECT_EQ(second.ReadNewest().value().value_or(v1::View()).number(), 1);
  ASSERT_OK(second.Append(Numbered(2)));
  for (int again = 0; again < 2; ++again) {
    EXPECT_FAILS(first.Append(Numbered(9)), kAlreadyExists, "exists");
  }
  EXPECT_EQ(ViewLog(series.path(), 7).ReadNewest().value().value_or(v1::View()).number(), 2);
  EXPECT_FALSE(ViewLog(series.path(), 8).ReadNewest().value());
  second.Erase();
  EXPECT_TRUE(std::filesystem::is_empty(series / ".views"));
}

TEST(ViewLogTest, TheFormatIsStableAndADamagedRecordIsNoProof) {
  const Scratch series;
  std::filesystem::create_directory(series / ".views");
  const std::string file = series / ".views/0000000000000007-000000.json";
  std::ofstream(file) << R"({"number":"3","members":[{"address":"a:1","givenUp":true}],"later":1})";
  const v1::View view = ViewLog(series.path(), 7).ReadNewest().value().value_or(v1::View());
  EXPECT_EQ(view.number(), 3);
  EXPECT_TRUE(view.members(0).given_up());
  std::ofstream(file) << R"({"number":"3","memb)";
  EXPECT_FAILS(ViewLog(series.path(), 7).ReadNewest(), kUnknown, "malformed");
}

}  // namespace
}  // namespace farstep::checkpoint
