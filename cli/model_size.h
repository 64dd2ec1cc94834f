#ifndef FARSTEP_CLI_MODEL_SIZE_H_
#define FARSTEP_CLI_MODEL_SIZE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "cli/estimate.h"

namespace farstep::cli {

// Reads "7B", "350M", "7e9" or "7_000_000_000". Nothing unless it is from 1 to 1e15.
std::optional<int64_t> ParseCount(const std::string& text);

// `model` is a count, a model's folder or one safetensors file.
absl::StatusOr<ModelSize> SizeOfModel(const std::string& model);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_MODEL_SIZE_H_
