// The contents of the files that Credentials names.

#ifndef FARSTEP_COMMON_NET_SECRETS_H_
#define FARSTEP_COMMON_NET_SECRETS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "farstep/credentials.h"

namespace farstep {

// The metadata that carries the token.
inline constexpr const char* kAuthorizationKey = "authorization";

enum class Rights : uint8_t { kNone, kReadOnly, kAll };

// Each is empty if its file is not given.
struct Secrets {
  std::string authorization;  // "Bearer TOKEN"
  std::string ca;             // These three are PEM.
  std::string certificate;
  std::string key;
  std::string read_authorization;  // Only a server has it.

  // What a caller's metadata is good for. Its time does not tell where they differ.
  Rights RightsOf(std::string_view presented) const;
};

absl::StatusOr<Secrets> LoadSecrets(const Credentials& credentials,
                                    const std::string& read_token_file = "");

}  // namespace farstep

#endif  // FARSTEP_COMMON_NET_SECRETS_H_
