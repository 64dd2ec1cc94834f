#include "cli/base_model.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>
#include <system_error>

#include "absl/strings/str_replace.h"
#include "common/base/status.h"

namespace farstep::cli {
namespace {

constexpr int64_t kSlab = 4 << 20;
constexpr int64_t kMaxJsonBytes = 256 << 20;
constexpr const char* kConfig = "config.json";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kChatTemplates = "additional_chat_templates";
// A processor keeps each tokenizer beyond its first in a folder, with this file.
constexpr const char* kTokenizer = "tokenizer_config.json";

// A loader could take any of these for the model's weights, which they no longer are.
bool HoldsWeights(const std::string& name) {
  constexpr std::array kSuffixes = {".safetensors", ".bin",     ".pt",     ".pth",
                                    ".ckpt",        ".h5",      ".onnx",   ".gguf",
                                    ".ot",          ".msgpack", ".tflite", ".index.json"};
  return std::ranges::any_of(kSuffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

absl::StatusOr<nlohmann::json> ParseObject(const std::string& text, const std::string& path) {
  // Python writes these, which are not JSON, and no value that matters here is one.
  auto json = nlohmann::json::parse(
      absl::StrReplaceAll(text, {{"-Infinity", "0"}, {"Infinity", "0"}, {": NaN", ": 0"}}), nullptr,
      /*allow_exceptions=*/false);
  if (json.is_object()) return json;
  return BadFile("{} is not a JSON object in UTF-8", Quoted(path));
}

absl::Status CopyFile(const checkpoint::Folder& from, const checkpoint::Folder& to,
                      const std::string& name) {
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Reader file, from.Read(name));
  FARSTEP_ASSIGN_OR_RETURN(checkpoint::Writer copy, to.Create(name));
  FARSTEP_RETURN_IF_ERROR(CopyBytes(file, 0, file.size(), copy));
  return copy.Finish();
}

// Leaves out weights, hidden files and what `to` has already. Of folders it takes a tokenizer's,
// down to `depth` levels.
absl::Status CopyFolder(const checkpoint::Folder& from, const checkpoint::Folder& to, int depth) {
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> names, from.List());
  for (const std::string& name : names) {
    if (to.Has(name) || name.starts_with('.') || HoldsWeights(name)) continue;
    const std::filesystem::path path = from.path() + "/" + name;
    std::error_code unknown;
    if (is_regular_file(path, unknown)) {
      FARSTEP_RETURN_IF_ERROR(CopyFile(from, to, name));
    } else if (depth > 0 && (name == kChatTemplates || exists(path / kTokenizer, unknown))) {
      FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder inner, checkpoint::Folder::Open(path));
      FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> files, inner.List());
      // A trainer's checkpoint has a tokenizer too, as does the export itself.
      if (inner.path() == to.path() || std::ranges::any_of(files, HoldsWeights)) continue;
      FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder copy,
                               checkpoint::Folder::Make(to.path() + "/" + name));
      FARSTEP_RETURN_IF_ERROR(CopyFolder(inner, copy, depth - 1));
    }
  }
  return to.Sync();
}

}  // namespace

absl::Status CopyBytes(const checkpoint::Reader& from, int64_t offset, int64_t bytes,
                       checkpoint::Writer& to) {
  checkpoint::Buffer buffer;
  for (int64_t done = 0; done < bytes; done += kSlab) {
    FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Bytes slab,
                             from.Read(offset + done, std::min(kSlab, bytes - done), buffer));
    FARSTEP_RETURN_IF_ERROR(to.Append(slab));
  }
  return absl::OkStatus();
}

absl::StatusOr<BaseModel> BaseModel::Open(const std::string& path) {
  FARSTEP_ASSIGN_OR_RETURN(checkpoint::Folder folder, checkpoint::Folder::Open(path));
  BaseModel model(std::move(folder));
  FARSTEP_RETURN_IF_ERROR(model.ReadConfig());
  FARSTEP_RETURN_IF_ERROR(model.ReadHeaders());
  return model;
}

absl::Status BaseModel::ReadConfig() {
  FARSTEP_ASSIGN_OR_RETURN(config_, folder_.ReadAll(kConfig, kMaxJsonBytes));
  // Transformers cannot read a byte-order mark, which an editor may have left.
  if (config_.starts_with("\xEF\xBB\xBF")) config_.erase(0, 3);
  FARSTEP_ASSIGN_OR_RETURN(nlohmann::json config,
                           ParseObject(config_, folder_.path() + "/" + kConfig));
  if (const nlohmann::json text = config["text_config"]; text.is_object()) config.update(text);
  for (const auto& [key, value] : config.items()) {
    // Tools that keep every number as a double write 2000.0.
    const double number = value.is_number() ? value.get<double>() : 0;
    if (number >= 1 && number < 0x1p53 && number == std::trunc(number)) {
      settings_[key] = static_cast<int64_t>(number);
    }
  }
  if (const int64_t rows = Setting({"vocab_size"});
      rows > 0 && config["tie_word_embeddings"] != false) {
    tied_rows_ = rows;
  }
  return absl::OkStatus();
}

int64_t BaseModel::Setting(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) {
    if (const auto found = settings_.find(key); found != settings_.end()) return found->second;
  }
  return 0;
}

absl::Status BaseModel::ReadHeaders() {
  std::set<std::string> names = {"model.safetensors"};
  if (!folder_.Has(*names.begin())) {
    if (!folder_.Has(kIndex)) {
      return BadFile("{} has neither model.safetensors nor {}; save it again with save_pretrained",
                     Quoted(folder_.path()), kIndex);
    }
    const std::string path = folder_.path() + "/" + kIndex;
    FARSTEP_ASSIGN_OR_RETURN(const std::string text, folder_.ReadAll(kIndex, kMaxJsonBytes));
    FARSTEP_ASSIGN_OR_RETURN(nlohmann::json index, ParseObject(text, path));
    names.clear();
    for (const nlohmann::json& name : index["weight_map"]) {
      if (!name.is_string()) return BadFile("{} maps a tensor to no file", Quoted(path));
      names.insert(name.get<std::string>());
    }
  }
  for (const std::string& name : names) {
    FARSTEP_ASSIGN_OR_RETURN(checkpoint::Reader file, folder_.Read(name));
    FARSTEP_ASSIGN_OR_RETURN(const std::vector<checkpoint::Entry> entries,
                             checkpoint::ReadHeader(file));
    files_.push_back(std::move(file));
    for (const checkpoint::Entry& entry : entries) tensors_[entry.name] = {entry, &files_.back()};
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> BaseModel::Tied(const Tensor& a, const Tensor& b) const {
  const checkpoint::Entry& entry = a.entry;
  if (entry.shape.empty() || entry.shape[0] != tied_rows_ || entry.shape != b.entry.shape ||
      entry.bytes != b.entry.bytes) {
    return false;
  }
  checkpoint::Buffer first;
  checkpoint::Buffer second;
  for (int64_t done = 0; done < entry.bytes; done += kSlab) {
    const int64_t bytes = std::min(kSlab, entry.bytes - done);
    FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Bytes x,
                             a.file->Read(entry.offset + done, bytes, first));
    FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Bytes y,
                             b.file->Read(b.entry.offset + done, bytes, second));
    if (checkpoint::AsText(x) != checkpoint::AsText(y)) return false;
  }
  return true;
}

absl::Status BaseModel::CopyCompanions(const checkpoint::Folder& to,
                                       const std::string& dtype) const {
  const std::regex setting(R"re(("(torch_)?dtype"\s*:\s*")(float32|float16|bfloat16))re");
  std::string config = config_;
  if (std::regex_search(config, setting)) {
    config = std::regex_replace(config, setting, "$1" + dtype);
  } else if (config.find("dtype\"") == std::string::npos && config.find(':') != std::string::npos) {
    config.insert(config.find('{') + 1, "\n  \"torch_dtype\": \"" + dtype + "\",");
  }
  FARSTEP_RETURN_IF_ERROR(to.Write(kConfig, checkpoint::AsBytes(config)));
  return CopyFolder(folder_, to, /*depth=*/2);
}

}  // namespace farstep::cli
