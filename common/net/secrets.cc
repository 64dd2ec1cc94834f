#include "common/net/secrets.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/status.h"
#include "common/base/text_file.h"

namespace farstep {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;

// Without the white space that editors put around a text.
absl::StatusOr<std::string> ReadText(const char* what, const std::string& path) {
  FARSTEP_ASSIGN_OR_RETURN(std::string text, ReadTextFile(what, path));
  absl::StripAsciiWhitespace(&text);
  return text;
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  if (path.empty()) return "";
  FARSTEP_ASSIGN_OR_RETURN(const std::string token, ReadText("token file", path));
  if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return Invalid(
        "the token file {} must hold one word of {} to {} ASCII characters, saved as ASCII or "
        "UTF-8; make one with `openssl rand -hex 32`",
        Quoted(path), kMinTokenBytes, kMaxTokenBytes);
  }
  return "Bearer " + token;
}

absl::StatusOr<std::string> ReadPem(const char* what, const std::string& path,
                                    const std::string& label) {
  if (path.empty()) return "";
  FARSTEP_ASSIGN_OR_RETURN(const std::string text, ReadText(what, path));
  if (!absl::StrContains(text, label + "-----")) {
    return Invalid("the {} {} has no {} in PEM form", what, Quoted(path), label);
  }
  // OpenSSL would fail later, and say why only in gRPC's log.
  if (absl::StrContains(text, "ENCRYPTED")) {
    return Invalid("the {} {} has a passphrase; remove it with `openssl pkey`", what, Quoted(path));
  }
  return text + "\n";
}

bool SameInConstantTime(std::string_view presented, std::string_view secret) {
  if (presented.size() != secret.size()) return false;
  volatile int difference = 0;
  for (size_t i = 0; i < presented.size(); ++i) {
    difference = difference | (presented[i] ^ secret[i]);
  }
  return difference == 0;
}

}  // namespace

Rights Secrets::RightsOf(std::string_view presented) const {
  if (authorization.empty() || SameInConstantTime(presented, authorization)) return Rights::kAll;
  const bool reads =
      !read_authorization.empty() && SameInConstantTime(presented, read_authorization);
  return reads ? Rights::kReadOnly : Rights::kNone;
}

absl::StatusOr<Secrets> LoadSecrets(const Credentials& credentials,
                                    const std::string& read_token_file) {
  if (credentials.tls_cert.empty() != credentials.tls_key.empty()) {
    return Invalid("a TLS certificate and its key must be given together");
  }
  Secrets secrets;
  FARSTEP_ASSIGN_OR_RETURN(secrets.authorization, ReadToken(credentials.token_file));
  FARSTEP_ASSIGN_OR_RETURN(secrets.read_authorization, ReadToken(read_token_file));
  if (!read_token_file.empty() && credentials.token_file.empty()) {
    return Invalid(
        "--read-token-file needs --token-file too, or a caller with no token could do more than "
        "one with the read-only token");
  }
  if (!read_token_file.empty() && secrets.read_authorization == secrets.authorization) {
    return Invalid(
        "--read-token-file and --token-file hold the same token; make another with `openssl rand "
        "-hex 32`");
  }
  FARSTEP_ASSIGN_OR_RETURN(secrets.ca, ReadPem("TLS authority", credentials.tls_ca, "CERTIFICATE"));
  FARSTEP_ASSIGN_OR_RETURN(secrets.certificate,
                           ReadPem("TLS certificate", credentials.tls_cert, "CERTIFICATE"));
  FARSTEP_ASSIGN_OR_RETURN(secrets.key, ReadPem("TLS key", credentials.tls_key, "PRIVATE KEY"));
  return secrets;
}

}  // namespace farstep
