#include "common/protocol/wire.h"

#include <optional>
#include <string_view>

#include "common/base/status.h"

namespace farstep {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };
constexpr uint64_t kPayloadTag = 15 << 3 | kLengthDelimited;

// Appends the bytes that it reads to `copy`.
std::optional<uint64_t> ReadVarint(PartReader& reader, std::string& copy) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && reader.remaining() > 0; shift += 7) {
    uint8_t byte = 0;
    reader.CopyTo(&byte, 1);
    copy.push_back(static_cast<char>(byte));
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

// Reads up to the field's body, and returns the size of that.
std::optional<uint64_t> ReadToBody(uint64_t tag, PartReader& reader, std::string& copy) {
  switch (tag & 7) {
    case kVarint:
      return ReadVarint(reader, copy) ? std::optional<uint64_t>(0) : std::nullopt;
    case kFixed64:
      return 8;
    case kLengthDelimited:
      return ReadVarint(reader, copy);
    case kFixed32:
      return 4;
    default:
      return std::nullopt;
  }
}

}  // namespace

std::string EncodeHead(const google::protobuf::Message& message, int64_t payload_bytes) {
  std::string head = message.SerializeAsString();
  if (payload_bytes == 0) return head;
  head.push_back(static_cast<char>(kPayloadTag));
  for (; payload_bytes >= 0x80; payload_bytes >>= 7) {
    head.push_back(static_cast<char>(payload_bytes | 0x80));
  }
  head.push_back(static_cast<char>(payload_bytes));
  return head;
}

absl::StatusOr<ByteSpans> Decode(const ByteSpans& wire, google::protobuf::Message& message) {
  const auto malformed = [&] {
    return Invalid("the message is not a well-formed {}", message.GetTypeName());
  };
  PartReader reader(wire);
  std::string head;
  ByteSpans payload;
  while (reader.remaining() > 0) {
    const size_t field_start = head.size();
    const std::optional<uint64_t> tag = ReadVarint(reader, head);
    const std::optional<uint64_t> body = tag ? ReadToBody(*tag, reader, head) : std::nullopt;
    if (!body || *body > static_cast<uint64_t>(reader.remaining())) return malformed();
    const auto size = static_cast<int64_t>(*body);
    if (*tag == kPayloadTag) {
      head.resize(field_start);
      payload.clear();  // As in Protobuf, the last occurrence wins.
      reader.Take(size, [&](std::span<const std::byte> part) { payload.push_back(part); });
    } else {
      head.resize(head.size() + size);
      reader.CopyTo(head.data() + head.size() - size, size);
    }
  }
  if (!message.ParseFromString(head)) return malformed();
  return payload;
}

std::string MethodPath(const google::protobuf::Message& request) {
  constexpr std::string_view kSuffix = "Request";
  const std::string name(request.GetDescriptor()->name());
  return "/farstep.v1.Optimizer/" + name.substr(0, name.size() - kSuffix.size());
}

}  // namespace farstep
