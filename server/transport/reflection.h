// gRPC's reflection protocol, v1 and v1alpha. The library's own service cannot be put behind a
// token or a limit, since it offers no way to refuse a call.

#ifndef FARSTEP_SERVER_TRANSPORT_REFLECTION_H_
#define FARSTEP_SERVER_TRANSPORT_REFLECTION_H_

#include <google/protobuf/descriptor.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/byte_spans.h"

namespace farstep::server {

bool IsReflection(std::string_view path);

// Turns a ServerReflectionRequest into a ServerReflectionResponse, both as on the wire.
absl::StatusOr<std::string> Reflect(const google::protobuf::ServiceDescriptor& service,
                                    const ByteSpans& request);

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_TRANSPORT_REFLECTION_H_
