// Tensors that hold a trainer's bytes, such as a streamed model's frozen weights, and no optimizer
// state. They move and end with their job, but a save leaves them out and a load leaves them alone.

#ifndef FARSTEP_COMMON_PROTOCOL_UNSAVED_H_
#define FARSTEP_COMMON_PROTOCOL_UNSAVED_H_

#include "farstep/v1/optimizer.pb.h"

namespace farstep {

// Their names begin with this.
inline constexpr const char* kUnsavedPrefix = "~unsaved/";

inline bool IsUnsaved(const v1::Tensor& tensor) {
  return tensor.name().starts_with(kUnsavedPrefix);
}

// Readers get what a checkpoint would hold.
inline bool IsPublished(const v1::Tensor& tensor) { return !IsUnsaved(tensor); }

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_UNSAVED_H_
