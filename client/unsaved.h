// Tensors that hold a trainer's bytes, such as a streamed model's frozen weights, and no optimizer
// state. They move and end with their job, but a save leaves them out and a load leaves them alone.

#ifndef FARSTEP_CLIENT_UNSAVED_H_
#define FARSTEP_CLIENT_UNSAVED_H_

#include "farstep/v1/checkpoint.pb.h"

namespace farstep::client {

// Their names begin with this.
inline constexpr const char* kUnsavedPrefix = "~unsaved/";

inline bool IsUnsaved(const v1::Tensor& tensor) {
  return tensor.name().starts_with(kUnsavedPrefix);
}

// Takes them out of a manifest whose shards have none of their chunks, and renumbers the others.
void DropUnsaved(v1::Manifest& manifest);

}  // namespace farstep::client

#endif  // FARSTEP_CLIENT_UNSAVED_H_
