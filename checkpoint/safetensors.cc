#include "checkpoint/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "common/base/status.h"

namespace farstep::checkpoint {
namespace {

// The safetensors library's own limit.
constexpr int64_t kMaxHeaderBytes = 100'000'000;

}  // namespace

std::string EncodeHeader(const std::vector<Entry>& entries) {
  nlohmann::json json = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const Entry& entry : entries) {
    json[entry.name] = {{"dtype", entry.dtype},
                        {"shape", entry.shape},
                        {"data_offsets", {offset, offset + entry.bytes}}};
    offset += entry.bytes;
  }
  std::string header(8, '\0');
  header += json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  header.resize((header.size() + 63) / 64 * 64, ' ');
  const uint64_t length = header.size() - 8;
  std::memcpy(header.data(), &length, 8);
  return header;
}

absl::StatusOr<std::vector<Entry>> ReadHeader(const Reader& file) {
  const auto malformed = [&](const std::string& why) {
    return BadFile("{} is not a whole safetensors file: {}", Quoted(file.path()), Printable(why));
  };
  Buffer buffer;
  FARSTEP_ASSIGN_OR_RETURN(const Bytes prefix, file.Read(0, 8, buffer));
  int64_t length = 0;
  std::memcpy(&length, prefix.data(), 8);
  if (length < 0 || length > kMaxHeaderBytes) {
    return malformed(AsText(prefix) == "version " ? "it is a Git LFS pointer" : "it has no header");
  }
  FARSTEP_ASSIGN_OR_RETURN(const Bytes text, file.Read(8, length, buffer));
  const int64_t start = 8 + length;
  std::vector<Entry> entries;
  try {
    const auto json = nlohmann::json::parse(AsText(text));
    for (const auto& [name, fields] : json.items()) {
      if (name == "__metadata__") continue;
      // As unsigned, since a conversion to a signed number could overflow.
      const auto count = [](const nlohmann::json& value) {
        return value.is_number_unsigned() ? static_cast<int64_t>(value.get<uint64_t>()) : -1;
      };
      const int64_t begin = count(fields.at("data_offsets").at(0));
      const int64_t end = count(fields.at("data_offsets").at(1));
      if (begin < 0 || end < begin || end > file.size() - start) {
        return malformed("tensor " + name + " lies outside it");
      }
      entries.push_back({name, fields.at("dtype"), {}, end - begin, start + begin});
      for (const auto& extent : fields.at("shape")) entries.back().shape.push_back(count(extent));
    }
  } catch (const nlohmann::json::exception& error) {
    return malformed(error.what());
  }
  return entries;
}

}  // namespace farstep::checkpoint
