#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <optional>
#include <set>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "checkpoint/series.h"
#include "checkpoint/shard.h"
#include "cli/base_model.h"
#include "cli/commands.h"
#include "cli/framework_checkpoint.h"
#include "cli/python.h"
#include "common/base/status.h"
#include "common/protocol/layout.h"
#include "common/protocol/state_layout.h"
#include "kernels/cpu/kernels.h"

namespace farstep::cli {
namespace {

struct Spelling {
  Dtype dtype;
  std::string_view flag;
  const char* safetensors;
  const char* torch;
};
constexpr std::array kSpellings = {Spelling{Dtype::kBf16, "bf16", "BF16", "bfloat16"},
                                   Spelling{Dtype::kFp16, "fp16", "F16", "float16"},
                                   Spelling{Dtype::kFp32, "fp32", "F32", "float32"}};

// One tensor of the result: a trained one, or else one of the base's.
struct Output {
  checkpoint::Entry entry;
  int trained = -1;
  const Spelling* type = nullptr;
  const BaseModel::Tensor* frozen = nullptr;
};

// The trained tensors, under the names that they have in a model without wrappers.
absl::StatusOr<std::vector<Output>> ListTrained(const v1::Manifest& manifest,
                                                const std::string& dtype) {
  std::vector<Output> outputs;
  for (const v1::Tensor& tensor : manifest.tensors()) {
    if (tensor.name().find(' ') != std::string::npos) {
      return Invalid(
          "tensor {} has no name of the model's; give the optimizer model.named_parameters(), with "
          "names that are unique across pipeline stages",
          Quoted(tensor.name()));
    }
    const Spelling& type = dtype.empty()
                               ? *std::ranges::find(kSpellings, DtypeOf(tensor), &Spelling::dtype)
                               : *std::ranges::find(kSpellings, dtype, &Spelling::flag);
    const std::string name = absl::StrReplaceAll(
        tensor.name(), {{"_orig_mod.", ""}, {"_checkpoint_wrapped_module.", ""}});
    outputs.push_back({{name,
                        type.safetensors,
                        {tensor.shape().begin(), tensor.shape().end()},
                        *CountElements(tensor) * SizeOf(type.dtype)},
                       static_cast<int>(outputs.size()),
                       &type});
  }
  constexpr std::string_view kDdp = "module.";
  if (std::ranges::all_of(outputs,
                          [&](const Output& o) { return o.entry.name.starts_with(kDdp); })) {
    for (Output& output : outputs) output.entry.name.erase(0, kDdp.size());
  }
  return outputs;
}

// Files such as GPT-2's hold the model without its head, and lack the first part of its names.
std::string MissingPrefix(const std::vector<Output>& trained, const BaseModel& base) {
  std::string prefix;
  for (const Output& output : trained) {
    const std::string& name = output.entry.name;
    if (base.tensors().contains(name)) return "";
    const size_t rest = name.find('.') + 1;
    if (prefix.empty() && base.tensors().contains(name.substr(rest))) prefix = name.substr(0, rest);
  }
  return prefix;
}

absl::Status AddBase(const BaseModel& base, const ExportFlags& flags,
                     std::vector<Output>& outputs) {
  const std::string prefix = MissingPrefix(outputs, base);
  std::map<std::string, const BaseModel::Tensor*> unused;
  for (const auto& [name, tensor] : base.tensors()) unused[prefix + name] = &tensor;
  std::vector<std::pair<const BaseModel::Tensor*, Output>> replaced;
  for (const Output& output : outputs) {
    const std::string& name = output.entry.name;
    if (const auto found = unused.extract(name)) {
      replaced.emplace_back(found.mapped(), output);
    } else if (std::ranges::none_of(flags.fresh, [&](const std::string& pattern) {
                 return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
               })) {
      // If the files only call it something else, the result would hold its untrained values too.
      return Error(
          absl::StatusCode::kNotFound,
          "the base has no tensor {}. If the model gained it in training, pass --new for it. If "
          "the base stores it under another name, export where Farstep's Python package is",
          Quoted(name));
    }
  }
  for (const auto& [original, output] : replaced) {
    if (original->entry.shape == output.entry.shape) continue;
    return Invalid(
        "tensor {} has another shape in the base; give the folder that save_pretrained wrote after "
        "the model was resized",
        Quoted(output.entry.name));
  }
  for (const auto& [name, tensor] : unused) {
    Output output{.entry = tensor->entry, .frozen = tensor};
    for (const auto& [original, trained] : replaced) {
      FARSTEP_ASSIGN_OR_RETURN(const bool tied, base.Tied(*tensor, *original));
      if (tied) output = trained;
    }
    output.entry.name = name;
    outputs.push_back(std::move(output));
  }
  return absl::OkStatus();
}

absl::Status CheckAverages(const checkpoint::Checkpoint& saved) {
  for (const v1::Tensor& tensor : saved.manifest.tensors()) {
    if (tensor.average()) continue;
    return Invalid(
        "tensor {} in {} has no moving average, since it was trained without average=; leave out "
        "--average",
        Quoted(tensor.name()), Quoted(saved.folder.path()));
  }
  return absl::OkStatus();
}

// Reads masters, or their averages, in the order of their tensors, from wherever they lie.
class Masters {
 public:
  Masters(const checkpoint::Checkpoint& saved, bool average)
      : saved_(saved), average_(average), places_(saved.manifest.tensors_size()) {
    for (const v1::Shard& shard : saved.manifest.shards()) {
      for (const v1::Range& range : shard.ranges())
        places_[range.tensor()][range.begin()] = {&shard, &range};
    }
  }

  absl::Status Write(int tensor, Dtype dtype, checkpoint::Writer& to) {
    constexpr size_t kMostOpen = 256;
    // The first step starts the average from the masters.
    const bool started = saved_.manifest.progress().tensor_steps(tensor) > 0;
    const v1::Field field = average_ && started ? v1::FIELD_AVERAGE : v1::FIELD_MASTER;
    for (const auto& [begin, place] : places_[tensor]) {
      const auto [shard, range] = place;
      if (!files_.contains(shard)) {
        if (files_.size() == kMostOpen) files_.clear();
        FARSTEP_ASSIGN_OR_RETURN(checkpoint::Reader file,
                                 checkpoint::OpenShard(saved_.folder, *shard));
        files_.emplace(shard, std::move(file));
      }
      const checkpoint::Run run{{*range}, checkpoint::BytesOf(*range)};
      FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Bytes state,
                               checkpoint::ReadRun(files_.at(shard), run, buffer_));
      // Only fp32 arrays come before either. Copied, since a file's offsets promise no alignment.
      const int64_t bytes = range->size() * SizeOf(kStateDtype);
      std::memcpy(masters_.data(), state.data() + LayoutOf(*range).IndexOf(field) * bytes, bytes);
      kernels::Narrow(masters_.data(), range->size(), dtype, weights_.data());
      FARSTEP_RETURN_IF_ERROR(
          to.Append(std::as_bytes(std::span(weights_)).first(range->size() * SizeOf(dtype))));
    }
    return absl::OkStatus();
  }

 private:
  const checkpoint::Checkpoint& saved_;
  bool average_;
  std::vector<std::map<int64_t, std::pair<const v1::Shard*, const v1::Range*>>> places_;
  std::map<const v1::Shard*, checkpoint::Reader> files_;
  checkpoint::Buffer buffer_;
  std::vector<float> masters_ = std::vector<float>(kChunkElements);
  std::vector<float> weights_ = std::vector<float>(kChunkElements);
};

absl::Status WriteWeights(const checkpoint::Checkpoint& saved, bool average,
                          std::vector<Output> outputs, checkpoint::Writer& file) {
  // Those whose size is the rounder come first, so that every tensor is aligned.
  std::ranges::stable_sort(outputs, std::greater(), [](const Output& output) {
    return std::countr_zero(static_cast<uint64_t>(output.entry.bytes) | 8);
  });
  std::vector<checkpoint::Entry> entries;
  std::set<std::string_view> names = {"__metadata__"};
  for (const Output& output : outputs) {
    if (!names.insert(output.entry.name).second) {
      return Invalid("two tensors would be named {}", Quoted(output.entry.name));
    }
    entries.push_back(output.entry);
  }
  FARSTEP_RETURN_IF_ERROR(file.Append(checkpoint::AsBytes(checkpoint::EncodeHeader(entries))));
  Masters masters(saved, average);
  for (const auto& [entry, trained, type, frozen] : outputs) {
    FARSTEP_RETURN_IF_ERROR(frozen ? CopyBytes(*frozen->file, entry.offset, entry.bytes, file)
                                   : masters.Write(trained, type->dtype, file));
  }
  return file.Finish();
}

absl::Status ExportInPython(const std::string& path, const ExportFlags& flags) {
  std::vector<std::string> words;
  if (flags.average) words.emplace_back("--average");
  if (flags.optimizer) words.emplace_back("--optimizer");
  if (!flags.dtype.empty()) words.push_back("--dtype=" + flags.dtype);
  if (!flags.base.empty()) words.push_back("--base=" + flags.base);
  for (const std::string& pattern : flags.fresh) words.push_back("--new=" + pattern);
  std::error_code ignored;
  words.insert(words.end(),
               {"--", std::filesystem::read_symlink("/proc/self/exe", ignored), path, flags.out});
  // Otherwise glibc keeps freed tensors of up to 32 MiB, and the memory grows with the model.
  setenv("MALLOC_MMAP_THRESHOLD_", "1048576", /*replace=*/0);
  return ExecPython("this export", "farstep._export.command", words);
}

}  // namespace

absl::Status CheckExportFlags(const ExportFlags& flags) {
  if (flags.out.empty()) return Invalid("the path to write to is empty");
  if (flags.optimizer && (!flags.dtype.empty() || !flags.base.empty() || flags.trained_only)) {
    return Invalid(
        "--optimizer keeps the masters in fp32, among the checkpoint's own files; leave out "
        "--dtype, --base and --trained-only");
  }
  if (flags.optimizer && flags.average) {
    return Invalid(
        "the moments that --optimizer writes belong to the masters, and not to their average; "
        "export with --average to another folder");
  }
  return absl::OkStatus();
}

absl::Status ExportCheckpoint(const std::string& path, const ExportFlags& flags) {
  FARSTEP_RETURN_IF_ERROR(CheckExportFlags(flags));
  const std::optional<FrameworkCheckpoint> framework = FindFrameworkCheckpoint(path);
  if (framework && !flags.trained_only) {
    // The state's own folder has always been of use where there is no Python, as on a server.
    if (framework->state != path || flags.optimizer || HasPythonPackage()) {
      return ExportInPython(framework->path, flags);
    }
    fmt::print(stderr, "Farstep's Python package is not here, so the rest of {} is passed over\n",
               Quoted(framework->path));
  }
  absl::StatusOr<checkpoint::Checkpoint> opened =
      checkpoint::OpenCheckpoint(framework ? framework->state : path);
  if (!opened.ok() && !framework) {
    if (const std::optional<FrameworkCheckpoint> within = AnyFrameworkCheckpointIn(path)) {
      return Invalid("{} is a folder of checkpoints; name one of them, such as {}", Quoted(path),
                     Quoted(within->path));
    }
  }
  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Checkpoint saved, std::move(opened));
  if (flags.optimizer) return ExportInPython(saved.folder.path(), flags);
  if (flags.average) FARSTEP_RETURN_IF_ERROR(CheckAverages(saved));
  FARSTEP_ASSIGN_OR_RETURN(std::vector<Output> outputs, ListTrained(saved.manifest, flags.dtype));
  const size_t trained = outputs.size();
  const auto largest =
      std::ranges::max_element(outputs, {}, [](const Output& o) { return o.entry.bytes; });
  const std::string dtype = outputs.empty() ? "float32" : largest->type->torch;
  std::optional<BaseModel> base;
  if (!flags.base.empty()) {
    FARSTEP_ASSIGN_OR_RETURN(base, BaseModel::Open(flags.base));
    const absl::Status added = AddBase(*base, flags, outputs);
    // Transformers knows which names it converts.
    if (absl::IsNotFound(added) && HasPythonPackage())
      return ExportInPython(saved.folder.path(), flags);
    FARSTEP_RETURN_IF_ERROR(added);
  }

  FARSTEP_ASSIGN_OR_RETURN(const checkpoint::Folder out, checkpoint::Folder::Make(flags.out));
  FARSTEP_RETURN_IF_ERROR(out.Lock());
  constexpr const char* kUnfinished = "model.safetensors.unfinished";
  std::error_code ignored;
  // Of an export that was interrupted. The Python package's is a folder.
  std::filesystem::remove_all(out.path() + "/" + kUnfinished, ignored);
  FARSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> present, out.List());
  if (!present.empty()) return Invalid("{} is not empty", Quoted(out.path()));
  absl::Cleanup undo = [&] {
    for (const std::string& name : out.List().value_or(present)) {
      std::filesystem::remove_all(out.path() + "/" + name, ignored);
    }
  };
  FARSTEP_ASSIGN_OR_RETURN(checkpoint::Writer file, out.Create(kUnfinished));
  FARSTEP_RETURN_IF_ERROR(WriteWeights(saved, flags.average, outputs, file));
  if (base) FARSTEP_RETURN_IF_ERROR(base->CopyCompanions(out, dtype));
  FARSTEP_RETURN_IF_ERROR(out.Publish(kUnfinished, "model.safetensors"));
  std::move(undo).Cancel();
  if (!flags.fresh.empty()) {
    fmt::print(stderr,
               "config.json is the base's; if the model has changed, write its own there, with "
               "model.config.save_pretrained\n");
  }
  fmt::print("wrote {}step {} to {}: {} trained tensors, and {} frozen or tied\n",
             flags.average ? "the average at " : "", saved.manifest.progress().step(),
             Quoted(out.path()), trained, outputs.size() - trained);
  return absl::OkStatus();
}

}  // namespace farstep::cli
