#ifndef FARSTEP_CLI_TABLE_H_
#define FARSTEP_CLI_TABLE_H_

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

namespace farstep::cli {

using Row = std::vector<std::string>;

// No row is longer than the first.
inline void PrintTable(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) fmt::print("{:{}}  ", row[i], widths[i]);
    fmt::print("{}\n", row.back());
  }
}

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_TABLE_H_
