#include "common/protocol/state_layout.h"

#include "common/protocol/spill.h"
#include "tests/messages.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

TEST(StateLayoutTest, AdamHasThreeArraysAndASlot) {
  const StateLayout& adam = LayoutOf(v1::Tensor());
  EXPECT_EQ(adam.HeldBytes(10, Dtype::kBf16), 140);
  EXPECT_EQ(adam.HeldBytes(10, Dtype::kFp32), 160);
  EXPECT_EQ(adam.WireBytes(v1::FIELD_STATE, 10, Dtype::kBf16), 120);
  EXPECT_EQ(adam.WireBytes(v1::FIELD_EXP_AVG, 10, Dtype::kBf16), 40);
  EXPECT_EQ(adam.WireBytes(v1::FIELD_WEIGHT, 10, Dtype::kBf16), 20);
}

TEST(StateLayoutTest, RawBytesHaveOneArrayAndNoSlot) {
  const StateLayout& raw = LayoutOf(v1::RULE_RAW_BYTES);
  EXPECT_EQ(raw.HeldBytes(10, Dtype::kBf16), 40);
  EXPECT_EQ(raw.WireBytes(v1::FIELD_STATE, 10, Dtype::kBf16), 40);
  for (int number = v1::Field_MIN; number <= v1::Field_MAX; ++number) {
    const auto field = static_cast<v1::Field>(number);
    EXPECT_EQ(raw.Has(field), field == v1::FIELD_MASTER || field == v1::FIELD_STATE) << field;
  }
}

TEST(StateLayoutTest, AServerThatListsNoRulesHasAdamAlone) {
  auto server = FromText<v1::DescribeReply>("version: '0.1.0'");
  EXPECT_OK(CheckServerHas(LayoutOf(v1::RULE_ADAM), server));
  EXPECT_FAILS(CheckServerHas(LayoutOf(v1::RULE_RAW_BYTES), server), kInvalidArgument,
               "Farstep 0.1.0, which lacks the update rule raw_bytes");
  server.add_rules(v1::RULE_RAW_BYTES);
  EXPECT_OK(CheckServerHas(LayoutOf(v1::RULE_RAW_BYTES), server));
}

TEST(StateLayoutTest, OnlySlotsKeepStateFromFillingADisk) {
  const auto server = FromText<v1::DescribeReply>("memory_free: 100 spill { free: 5000 }");
  EXPECT_EQ(RoomOn(server, /*state=*/14, /*slots=*/2).in_all, 700);
  EXPECT_EQ(RoomOn(server, /*state=*/14, /*slots=*/0).in_all, 5100);
}

}  // namespace
}  // namespace farstep
