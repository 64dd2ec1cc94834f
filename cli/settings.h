// Flags that come from the environment or from a TOML file.
//
// CLI11 reads the file and converts and checks every value, but the sources are applied here: its
// own order puts a file above the environment, it takes no file for a subcommand, and from version
// 2.4 it drops a variable's bad value in silence.
//
// The file has one KEY = VALUE a line, and comments. It has no tables, arrays, escapes or triple
// quotes. Relative paths start at the working folder, and one that begins with ~ is refused.

#ifndef FARSTEP_CLI_SETTINGS_H_
#define FARSTEP_CLI_SETTINGS_H_

#include <CLI/App.hpp>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace farstep::cli {

// Makes every numeric flag of the command and its subcommands take numbers as people write them:
// with underscores between digits, in decimal despite a leading zero, and as 4.0 or 1e3 if whole.
void AcceptWrittenNumbers(CLI::App& command);

// Gives each flag that the command line has left out the value of FARSTEP_SERVE_<FLAG>, or else
// that of its key in the file that --config, or else FARSTEP_CONFIG, names.
absl::Status ApplySettings(CLI::App& serve);

// The variables that begin with FARSTEP_SERVE_ and belong to no flag.
std::vector<std::string> StrayVariables(CLI::App& serve);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_SETTINGS_H_
