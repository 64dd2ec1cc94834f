// The kinds of values that flags take. The In functions are transforms: they return the number as
// CLI11 reads it, or throw its ValidationError.

#ifndef FARSTEP_CLI_FLAGS_H_
#define FARSTEP_CLI_FLAGS_H_

#include <CLI/CLI.hpp>
#include <string>

#include "absl/status/status.h"

namespace farstep::cli {

// CLI11's own check of a range lets NaN pass.
CLI::Validator Between(double least, double most);

// `range` spells `most` out, with an example.
std::string InBytes(const std::string& size, double most, const std::string& range);
std::string InDiskBytes(const std::string& size);
// The unit is needed, and its case tells bits from bytes.
std::string InBytesPerSecond(const std::string& rate);
std::string InOnes(const std::string& count);

// An empty value is refused, so that an unset shell variable cannot turn a protection off.
CLI::Option* AddFile(CLI::App& command, const char* name, std::string& path, const char* help);

// Adds `farstep plan`, which leaves what went wrong in `result`.
void AddPlan(CLI::App& app, absl::Status& result);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_FLAGS_H_
