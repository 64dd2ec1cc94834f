#ifndef FARSTEP_CLI_FRAMEWORK_CHECKPOINT_H_
#define FARSTEP_CLI_FRAMEWORK_CHECKPOINT_H_

#include <optional>
#include <string>

namespace farstep::cli {

// The Trainer's or Accelerate's folder, with farstep/ in it, or Lightning's file, with a folder
// NAME.farstep/STEP/ beside it.
struct FrameworkCheckpoint {
  std::string path;
  std::string state;  // The job's half.
};

// `given` is either half, and `state` is `given` itself if it is the job's. It goes by the names of
// the files alone.
std::optional<FrameworkCheckpoint> FindFrameworkCheckpoint(const std::string& given);

// One of those that lie in `folder`, as they do in the Trainer's output_dir.
std::optional<FrameworkCheckpoint> AnyFrameworkCheckpointIn(const std::string& folder);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_FRAMEWORK_CHECKPOINT_H_
