// Hands a command over to the Python package.

#ifndef FARSTEP_CLI_PYTHON_H_
#define FARSTEP_CLI_PYTHON_H_

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace farstep::cli {

// Becomes this environment's Python, which exits with `module.main(arguments)`. The current folder
// is not on its sys.path. Returns only if it cannot; `task`, such as "importing", is for the error.
absl::Status ExecPython(const char* task, const char* module,
                        const std::vector<std::string>& arguments);

// Whether that Python starts, and has the package.
bool HasPythonPackage();

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_PYTHON_H_
