#include "common/protocol/wire.h"

#include "farstep/v1/optimizer.pb.h"
#include "tests/messages.h"
#include "tests/seeded.h"
#include "tests/statuses.h"

namespace farstep {
namespace {

v1::PushRequest Request() {
  return FromText<v1::PushRequest>(
      "stamp { job: 1 epoch { number: 2 id: 3 } } sequence: 300 field: FIELD_GRADIENT "
      "pieces { tensor: 4 region { offset: 5000000000 run: 1 count: 1 } }");
}

ByteSpans Split(const std::string& bytes, size_t length) {
  ByteSpans parts;
  for (auto rest = std::as_bytes(std::span(bytes)); !rest.empty();) {
    parts.push_back(rest.first(std::min(length, rest.size())));
    rest = rest.subspan(parts.back().size());
    parts.emplace_back();
  }
  return parts;
}

std::string Join(const ByteSpans& parts) {
  std::string bytes(SizeOf(parts), 0);
  PartReader(parts).CopyTo(bytes.data(), std::ssize(bytes));
  return bytes;
}

TEST(WireTest, HeadAndPayloadAreProtobufsOwnEncoding) {
  for (const int size : {0, 1, 127, 128, 16383, 16384, 1 << 21}) {
    const std::string payload(size, 'x');
    v1::PushRequest whole = Request();
    whole.set_payload(payload);
    EXPECT_TRUE(EncodeHead(Request(), size) + payload == whole.SerializeAsString()) << size;
  }
}

TEST(WireTest, DecodesHoweverTheBytesAreSplit) {
  const std::string payload = std::string(200, 'x') + "end";
  const std::string bytes = EncodeHead(Request(), std::ssize(payload)) + payload;
  for (size_t length = 1; length <= bytes.size(); ++length) {
    v1::PushRequest decoded;
    EXPECT_EQ(Join(Decode(Split(bytes, length), decoded).value()), payload);
    EXPECT_EQ(decoded.SerializeAsString(), Request().SerializeAsString());
  }
}

TEST(WireTest, ThePayloadIsAViewOfTheInput) {
  const std::string bytes = EncodeHead(Request(), 4) + "abcd";
  v1::PushRequest decoded;
  const ByteSpans payload = Decode(Split(bytes, bytes.size()), decoded).value();
  ASSERT_EQ(payload.size(), 1);
  EXPECT_EQ(static_cast<const void*>(payload[0].data()), &bytes[bytes.size() - 4]);
}

TEST(WireTest, ThePayloadMayStandAnywhereAndTheLastOneWins) {
  const v1::PushRequest empty;
  const std::string bytes =
      EncodeHead(empty, 3) + "old" + EncodeHead(empty, 3) + "new" + Request().SerializeAsString();
  v1::PushRequest decoded;
  EXPECT_EQ(Join(Decode(Split(bytes, 5), decoded).value()), "new");
  EXPECT_EQ(decoded.sequence(), 300);
}

TEST(WireTest, RefusesLengthsBeyondTheMessage) {
  const std::string truncated = EncodeHead(Request(), 4) + "abc";
  const std::string endless = "\x7a" + std::string(11, '\xff');
  const std::string enormous = "\x7a" + std::string(9, '\xff') + "\x01";
  for (const std::string& bytes : {truncated, endless, enormous}) {
    v1::PushRequest decoded;
    EXPECT_FAILS(Decode(Split(bytes, 3), decoded), kInvalidArgument, "farstep.v1.PushRequest");
  }
}

TEST(WireTest, WhatItAcceptsOfDamagedMessagesProtobufReadsTheSame) {
  Seeded random;
  int accepted = 0;
  constexpr int kTrials = 5000;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string bytes = EncodeHead(Request(), 8) + "abcdefgh";
    bytes[random.Between(0, std::ssize(bytes) - 1)] = static_cast<char>(random.Between(0, 255));
    if (random.Between(0, 3) == 0) bytes.resize(random.Between(0, std::ssize(bytes)));
    v1::PushRequest decoded;
    const absl::StatusOr<ByteSpans> payload = Decode(Split(bytes, random.Between(1, 9)), decoded);
    if (!payload.ok()) continue;
    ++accepted;
    decoded.set_payload(Join(*payload));
    v1::PushRequest expected;
    ASSERT_TRUE(expected.ParseFromString(bytes)) << trial;
    ASSERT_EQ(decoded.SerializeAsString(), expected.SerializeAsString()) << trial;
  }
  EXPECT_GT(accepted, kTrials / 10);
  EXPECT_LT(accepted, kTrials * 9 / 10);
}

TEST(WireTest, EachRequestNamesItsOwnMethod) {
  const auto* service = v1::Stamp::descriptor()->file()->FindServiceByName("Optimizer");
  auto* factory = google::protobuf::MessageFactory::generated_factory();
  for (int i = 0; i < service->method_count(); ++i) {
    const auto* method = service->method(i);
    EXPECT_EQ(MethodPath(*factory->GetPrototype(method->input_type())),
              "/farstep.v1.Optimizer/" + std::string(method->name()));
  }
}

}  // namespace
}  // namespace farstep
