#include "cli/model_size.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "cli/base_model.h"
#include "common/base/status.h"

namespace farstep::cli {
namespace {

using checkpoint::Entry;

// A header does not say what is trained. These are the common buffers: BatchNorm's statistics,
// rotary frequencies and GPT-2's causal masks.
bool IsBuffer(const Entry& entry) {
  const std::string& name = entry.name;
  return name.ends_with(".running_mean") || name.ends_with(".running_var") ||
         name.ends_with(".inv_freq") || name.ends_with(".masked_bias") ||
         (name.ends_with(".bias") && entry.shape.size() == 4) || entry.dtype == "I64" ||
         entry.dtype == "BOOL";
}

absl::StatusOr<std::vector<Entry>> ReadFile(const std::filesystem::path& path) {
  FARSTEP_ASSIGN_OR_RETURN(const auto folder,
                           checkpoint::Folder::Open(std::filesystem::absolute(path).parent_path()));
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Reader file, folder.Read(path.filename()));
  return checkpoint::ReadHeader(file);
}

// What a config leaves out is as in a Llama.
std::optional<ModelShape> ShapeOf(const BaseModel& model) {
  const auto read = [&](std::initializer_list<const char*> keys, double otherwise) {
    const int64_t value = model.Setting(keys);
    return value > 0 ? static_cast<double>(value) : otherwise;
  };
  ModelShape shape{.layers = read({"num_hidden_layers", "n_layer", "num_layers"}, 0),
                   .hidden = read({"hidden_size", "n_embd", "d_model"}, 0),
                   .vocabulary = read({"vocab_size"}, 0)};
  if (shape.layers == 0 || shape.hidden == 0) return std::nullopt;
  const double heads = read({"num_attention_heads", "n_head"}, 1);
  const double head = read({"head_dim"}, shape.hidden / heads);
  shape.queries = heads * head;
  shape.keys = read({"num_key_value_heads"}, heads) * head;
  shape.feed_forward =
      read({"moe_intermediate_size", "intermediate_size", "n_inner"}, 4 * shape.hidden) *
      read({"num_experts_per_tok"}, 1);
  return shape;
}

absl::StatusOr<std::vector<Entry>> ReadFolder(const std::string& path,
                                              std::optional<ModelShape>& shape) {
  const absl::StatusOr<BaseModel> opened = BaseModel::Open(path);
  if (!opened.ok()) {
    return Invalid("{}; or give a count of parameters, such as 7B", MessageOf(opened.status()));
  }
  const BaseModel& model = *opened;
  shape = ShapeOf(model);
  std::vector<Entry> entries;
  std::map<std::vector<int64_t>, const BaseModel::Tensor*> first_of_shape;
  for (const auto& [name, tensor] : model.tensors()) {
    const auto [first, added] = first_of_shape.emplace(tensor.entry.shape, &tensor);
    FARSTEP_ASSIGN_OR_RETURN(const bool tied, added ? false : model.Tied(*first->second, tensor));
    if (!tied) entries.push_back(tensor.entry);
  }
  return entries;
}

}  // namespace

std::optional<int64_t> ParseCount(const std::string& text) {
  static const std::map<char, double> kUnits = {
      {'k', 1e3}, {'m', 1e6}, {'b', 1e9}, {'g', 1e9}, {'t', 1e12}};
  std::string number = absl::AsciiStrToLower(absl::StrReplaceAll(text, {{"_", ""}}));
  double unit = 1;
  if (!number.empty() && kUnits.contains(number.back())) {
    unit = kUnits.at(number.back());
    number.pop_back();
  }
  double count = 0;
  if (!absl::SimpleAtod(number, &count) || !(count * unit >= 1 && count * unit <= 1e15)) return {};
  return std::llround(count * unit);
}

absl::StatusOr<ModelSize> SizeOfModel(const std::string& model) {
  std::error_code error;
  const std::filesystem::file_status found = std::filesystem::status(model, error);
  if (!exists(found)) {
    if (const std::optional<int64_t> count = ParseCount(model))
      return ModelSize{.parameters = *count};
    return Invalid("{} is neither a count of parameters, such as 7B or 7e9, nor a folder here",
                   Quoted(model));
  }
  ModelSize size;
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<Entry> entries,
                           is_directory(found) ? ReadFolder(model, size.shape) : ReadFile(model));
  static const std::map<std::string, int> kSizes = {
      {"BF16", 2}, {"F16", 2}, {"F32", 4}, {"F64", 8}};
  for (const Entry& entry : entries) {
    if (IsBuffer(entry)) continue;
    if (!kSizes.contains(entry.dtype)) {
      return Invalid("tensor {} of {} is {}, so the model is quantized; give a count instead",
                     Quoted(entry.name), Quoted(model), Printable(entry.dtype));
    }
    const int64_t elements = entry.bytes / kSizes.at(entry.dtype);
    size.parameters += elements;
    size.largest_tensor = std::max(size.largest_tensor, elements);
  }
  if (size.parameters == 0) return Invalid("{} holds no parameters", Quoted(model));
  return size;
}

}  // namespace farstep::cli
