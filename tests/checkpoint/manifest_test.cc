#include "checkpoint/manifest.h"

#include <functional>

#include "absl/strings/str_replace.h"
#include "tests/messages.h"
#include "tests/statuses.h"

namespace farstep::checkpoint {
namespace {

// It has a tensor of more than 2^32 bytes, and numbers that a double cannot hold.
v1::Manifest Sample() {
  auto manifest = FromText<v1::Manifest>(
      R"(format: 1 job: "é\n" rank_states: "\000\377" tensors { name: "w" shape: 536870913 dtype: DTYPE_BF16 }
         progress { step: 3 tensor_steps: 3 loss_scale: 0.1 }
         shards { file: "f" header_xxh3: 18446744073709551615 })");
  for (int64_t begin = 0; begin <= 1 << 29; begin += 1 << 18) {
    v1::Range& range = *manifest.mutable_shards(0)->add_ranges();
    range.set_begin(begin);
    range.set_size(begin == 1 << 29 ? 1 : 1 << 18);
    range.set_offset(12 * begin);
  }
  return manifest;
}

TEST(ManifestTest, ReadsBackExactlyWithEitherLineEnd) {
  const std::string text = EncodeManifest(Sample()).value();
  for (const char* end : {"\n", "\r\n"}) {
    EXPECT_EQ(DecodeManifest(absl::StrReplaceAll(text, {{"\n", end}})).value().SerializeAsString(),
              Sample().SerializeAsString());
  }
}

TEST(ManifestTest, EveryFlippedBitAndEveryTruncationIsRefused) {
  const std::string text =
      EncodeManifest(FromText<v1::Manifest>("format: 1 progress { step: 3 loss_scale: 1 }"))
          .value();
  ASSERT_OK(DecodeManifest(text));
  for (size_t bit = 0; bit < 8 * text.size(); ++bit) {
    std::string flipped = text;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ 1 << bit % 8);
    EXPECT_FAILS(DecodeManifest(flipped), kUnknown, "");
    EXPECT_FAILS(DecodeManifest(text.substr(0, bit / 8)), kUnknown, "");
  }
}

TEST(ManifestTest, OneThatDoesNotHoldEachChunkOnceIsRefused) {
  const auto decode = [](const std::function<void(v1::Manifest&, v1::Range&)>& spoil) {
    v1::Manifest manifest = Sample();
    spoil(manifest, *manifest.mutable_shards(0)->mutable_ranges(1));
    return DecodeManifest(EncodeManifest(manifest).value());
  };
  EXPECT_FAILS(decode([](auto& m, auto&) { m.set_format(3); }), kUnknown, "format 3");
  // The first readers of format 1 would take it for Adam's.
  EXPECT_FAILS(decode([](auto& m, auto&) { m.mutable_tensors(0)->set_average(true); }), kUnknown,
               "format 1 cannot hold");
  EXPECT_FAILS(decode([](auto&, auto& r) { r.set_moments(v1::MOMENTS_INT8); }), kUnknown,
               "not one of its");
  EXPECT_FAILS(decode([](auto& m, auto&) { m.clear_shards(); }), kUnknown, "0 ranges for 2049");
  EXPECT_FAILS(decode([](auto&, auto& r) { r.set_begin(0); }), kUnknown, "comes twice");
  EXPECT_FAILS(decode([](auto&, auto& r) { r.set_begin(1 << 30); }), kUnknown, "not one of its");
  EXPECT_FAILS(decode([](auto&, auto& r) { r.set_tensor(1); }), kUnknown, "not one of its");
  EXPECT_FAILS(decode([](auto&, auto& r) { r.set_begin(1); }), kUnknown, "not a chunk");
  EXPECT_FAILS(decode([](auto& m, auto&) { m.clear_tensors(); }), kUnknown, "counters");
}

TEST(ManifestTest, FormatOneHoldsAdamsStateAlone) {
  v1::Manifest manifest = Sample();
  EXPECT_EQ(EncodeManifest(manifest).value().find("rule"), std::string::npos);
  manifest.mutable_shards(0)->mutable_ranges(1)->set_rule(v1::RULE_RAW_BYTES);
  EXPECT_FAILS(DecodeManifest(EncodeManifest(manifest).value()), kUnknown, "not one of its");
  manifest.mutable_tensors(0)->set_name("~unsaved/w");
  manifest.mutable_tensors(0)->set_rule(v1::RULE_RAW_BYTES);
  EXPECT_FAILS(DecodeManifest(EncodeManifest(manifest).value()), kUnknown,
               "raw_bytes, which format 1 cannot hold");
}

}  // namespace
}  // namespace farstep::checkpoint
