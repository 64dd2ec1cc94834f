#include "server/transport/reflection.h"

#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/unknown_field_set.h>

#include <tuple>

#include "common/base/status.h"

namespace farstep::server {
namespace {

using google::protobuf::FileDescriptor;
using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

constexpr int64_t kMaxRequestBytes = 64 << 10;

// Field numbers of grpc/reflection/v1/reflection.proto, which distributions do not install.
enum RequestField : uint8_t { kFileByName = 3, kFileWithSymbol = 4, kListServices = 7 };
enum ResponseField : uint8_t { kOriginalRequest = 2, kFiles = 4, kServices = 6, kError = 7 };

std::string Field(int number, const std::string& value) {
  UnknownFieldSet fields;
  fields.AddLengthDelimited(number, value);
  std::string bytes;
  // It fails only for more than 2 GiB.
  std::ignore = fields.SerializeToString(&bytes);
  return bytes;
}

// A client asks for a file's imports by itself.
std::string Files(const FileDescriptor* file) {
  if (file == nullptr) {
    const std::string code = {1 << 3, static_cast<char>(absl::StatusCode::kNotFound)};
    return Field(kError, code + Field(2, "the server knows no such file, symbol or extension"));
  }
  google::protobuf::FileDescriptorProto proto;
  file->CopyTo(&proto);
  return Field(kFiles, Field(1, proto.SerializeAsString()));
}

std::string Respond(const google::protobuf::ServiceDescriptor& service,
                    const UnknownFieldSet& request) {
  const auto& pool = *service.file()->pool();
  for (int i = 0; i < request.field_count(); ++i) {
    const UnknownField& field = request.field(i);
    if (field.type() != UnknownField::TYPE_LENGTH_DELIMITED) continue;
    const auto& name = field.length_delimited();
    if (field.number() == kFileByName) return Files(pool.FindFileByName(name));
    if (field.number() == kFileWithSymbol) return Files(pool.FindFileContainingSymbol(name));
    if (field.number() == kListServices) {
      return Field(kServices, Field(1, Field(1, std::string(service.full_name()))));
    }
  }
  // The other questions are about extensions, and there are none.
  return Files(nullptr);
}

}  // namespace

bool IsReflection(std::string_view path) {
  return path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
         path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
}

absl::StatusOr<std::string> Reflect(const google::protobuf::ServiceDescriptor& service,
                                    const ByteSpans& request) {
  PartReader reader(request);
  if (reader.remaining() > kMaxRequestBytes) {
    return Invalid("a reflection request may have at most {} bytes", kMaxRequestBytes);
  }
  std::string bytes(reader.remaining(), '\0');
  reader.CopyTo(bytes.data(), reader.remaining());
  UnknownFieldSet fields;
  if (!fields.ParseFromString(bytes)) return Invalid("the reflection request is malformed");
  return Field(kOriginalRequest, bytes) + Respond(service, fields);
}

}  // namespace farstep::server
