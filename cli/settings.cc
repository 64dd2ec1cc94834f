#include "cli/settings.h"

#include <unistd.h>

#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/text_file.h"

namespace farstep::cli {
namespace {

constexpr const char* kPrefix = "FARSTEP_SERVE_";

using Options = std::map<std::string, CLI::Option*>;  // By key.

Options Settable(CLI::App& command) {
  Options options;
  for (CLI::Option* option : command.get_options()) {
    if (option->get_configurable()) options[option->get_lnames().front()] = option;
  }
  return options;
}

std::string VariableOf(const std::string& key) {
  return kPrefix + absl::AsciiStrToUpper(absl::StrReplaceAll(key, {{"-", "_"}}));
}

// Does nothing if a source that ranks higher has set the option.
absl::Status Set(CLI::Option& option, const std::string& value) {
  if (!option.empty()) return absl::OkStatus();
  // An unset variable in a script must turn neither a protection off nor --insecure on.
  if (value.empty()) return Invalid("the value is empty; give one, or leave the setting out");
  if (value.starts_with('~')) {
    return Invalid("only a shell expands the ~ of {}; write the whole path", Quoted(value));
  }
  try {
    option.add_result(value)->run_callback();
  } catch (const std::exception& error) {
    if (option.get_expected_min() == 0) return Invalid("{} is not true or false", Quoted(value));
    return Invalid("{}", error.what());
  }
  return absl::OkStatus();
}

absl::Status SetFromVariable(CLI::Option& option, const std::string& variable) {
  const char* value = std::getenv(variable.c_str());
  return value == nullptr ? absl::OkStatus() : At(variable, Set(option, value));
}

// CLI11 2.1 would cut a string at a '#', and leave its escapes as they are.
absl::StatusOr<std::string> WithoutComment(const std::string& line) {
  char quote = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    if (quote == 0 && line[i] == '#') return line.substr(0, i);
    if (quote == '"' && line[i] == '\\') {
      return Invalid("escapes are not read; write the characters themselves, in single quotes");
    }
    if (quote == 0 && !absl::ascii_isascii(line[i])) {
      return Invalid("column {} has a curly quote, a no-break space or the like; type it again",
                     i + 1);
    }
    if (quote == 0 && (line[i] == '"' || line[i] == '\'')) {
      if (line.substr(i, 3) == std::string(3, line[i])) {
        return Invalid("triple quotes are not read; write the text on one line, in single quotes");
      }
      quote = line[i];
    } else if (line[i] == quote) {
      quote = 0;
    }
  }
  if (quote != 0) return Invalid("a quote is not closed");
  return line;
}

// Takes the line's key out of `unseen`.
absl::Status SetFromLine(const std::string& whole, const Options& options, Options& unseen) {
  FARSTEP_ASSIGN_OR_RETURN(std::string line, WithoutComment(whole));
  absl::StripAsciiWhitespace(&line);
  if (line.empty()) return absl::OkStatus();
  CLI::ConfigTOML toml;
  toml.comment('\n');
  std::istringstream stream(line);
  const std::vector<CLI::ConfigItem> items = toml.from_config(stream);
  if (line.find('=') == std::string::npos || items.size() != 1) {
    return Invalid("{} is not KEY = VALUE; all keys are at the top level, in no table",
                   Quoted(line));
  }
  const std::string key = items[0].fullname();
  if (!options.contains(key)) {
    const auto name = [](std::string* out, const auto& entry) { *out += entry.first; };
    return Invalid("there is no key {}; the keys are {}", Quoted(key),
                   absl::StrJoin(options, ", ", name));
  }
  if (unseen.erase(key) == 0) return Invalid("{} is given twice", key);
  if (items[0].inputs.size() != 1) {
    return Invalid("{} takes one value; put a text in straight quotes", key);
  }
  return At(key, Set(*options.at(key), items[0].inputs[0]));
}

absl::Status SetFromFile(const std::string& path, const Options& options) {
  FARSTEP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile("configuration file", path));
  if (text.find('\0') != std::string::npos) {
    return Invalid("{} is not in UTF-8, as TOML must be; save it again as that", Quoted(path));
  }
  const std::vector<std::string> lines =
      absl::StrSplit(absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}}), '\n');
  Options unseen = options;
  for (size_t i = 0; i < lines.size(); ++i) {
    FARSTEP_RETURN_IF_ERROR(At(fmt::format("{}, line {}", Printable(path), i + 1),
                               SetFromLine(lines[i], options, unseen)));
  }
  return absl::OkStatus();
}

std::string WithoutSeparators(const std::string& text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool separator = text[i] == '_' && i > 0 && absl::ascii_isdigit(text[i - 1]) &&
                           absl::ascii_isdigit(text[i + 1]);
    if (!separator) plain += text[i];
  }
  return plain;
}

// CLI11 would read a leading zero as octal. What is no whole number is left for it to refuse.
std::string InDecimal(const std::string& text) {
  double value = 0;
  const bool whole = absl::SimpleAtod(WithoutSeparators(text), &value) &&
                     std::abs(value) < 0x1p53 && value == std::trunc(value);
  return whole ? std::to_string(static_cast<int64_t>(value)) : text;
}

}  // namespace

void AcceptWrittenNumbers(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string described = option->get_type_name();
    const std::string type = described.substr(0, described.find(':'));
    // A transform runs before those that were added earlier, and before every check.
    if (type == "INT" || type == "UINT") {
      option->transform(InDecimal);
    } else if (type == "FLOAT" || type == "SIZE" || type == "SPEED") {
      option->transform(WithoutSeparators);
    }
  }
  for (CLI::App* inner : command.get_subcommands({})) AcceptWrittenNumbers(*inner);
}

absl::Status ApplySettings(CLI::App& serve) {
  const Options options = Settable(serve);
  for (const auto& [key, option] : options) {
    FARSTEP_RETURN_IF_ERROR(SetFromVariable(*option, VariableOf(key)));
  }
  CLI::Option& config = *serve.get_option("--config");
  FARSTEP_RETURN_IF_ERROR(SetFromVariable(config, "FARSTEP_CONFIG"));
  return config.empty() ? absl::OkStatus() : SetFromFile(config.results().front(), options);
}

std::vector<std::string> StrayVariables(CLI::App& serve) {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with(kPrefix)) names.emplace_back(text.substr(0, text.find('=')));
  }
  for (const auto& [key, option] : Settable(serve)) std::erase(names, VariableOf(key));
  return names;
}

}  // namespace farstep::cli
