#ifndef FARSTEP_CLI_BASE_MODEL_H_
#define FARSTEP_CLI_BASE_MODEL_H_

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

namespace farstep::cli {

// A Hugging Face model's folder, from which an export takes what was not trained.
class BaseModel {
 public:
  struct Tensor {
    checkpoint::Entry entry;
    const checkpoint::Reader* file = nullptr;
  };

  static absl::StatusOr<BaseModel> Open(const std::string& path);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  // The first of these keys that holds a whole number above zero in the config, or else zero.
  int64_t Setting(std::initializer_list<const char*> keys) const;
  // Whether the two are one embedding, which the files hold twice.
  absl::StatusOr<bool> Tied(const Tensor& a, const Tensor& b) const;

  // Copies the config, the tokenizer and the like. The config then names `dtype`.
  absl::Status CopyCompanions(const checkpoint::Folder& to, const std::string& dtype) const;

 private:
  explicit BaseModel(checkpoint::Folder folder) : folder_(std::move(folder)) {}
  absl::Status ReadConfig();
  absl::Status ReadHeaders();

  checkpoint::Folder folder_;
  std::string config_;
  std::map<std::string, int64_t> settings_;
  int64_t tied_rows_ = -1;  // The size of the vocabulary, if embeddings may be tied.
  std::deque<checkpoint::Reader> files_;
  std::map<std::string, Tensor> tensors_;
};

// Copies a range of a file in bounded memory.
absl::Status CopyBytes(const checkpoint::Reader& from, int64_t offset, int64_t bytes,
                       checkpoint::Writer& to);

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_BASE_MODEL_H_
