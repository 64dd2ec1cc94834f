#include "cli/metrics_endpoint.h"

#include <microhttpd.h>
#include <netdb.h>
#include <prometheus/counter.h>
#include <prometheus/registry.h>
#include <prometheus/summary.h>
#include <prometheus/text_serializer.h>

#include <chrono>
#include <string>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"

namespace farstep::cli {
namespace {

// With these, silent connections take neither the trainers' descriptors nor the port for long.
constexpr unsigned kMaxConnections = 128;
constexpr unsigned kIdleSeconds = 3;

MHD_Result Respond(MHD_Connection* connection, unsigned code, std::string body) {
  MHD_Response* response =
      MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  const absl::Cleanup release = [&] { MHD_destroy_response(response); };
  MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, "text/plain; charset=utf-8");
  return MHD_queue_response(connection, code, response);
}

class MetricsEndpoint final : public Metrics {
 public:
  explicit MetricsEndpoint(std::unique_ptr<prometheus::Collectable> source)
      : source_(std::move(source)) {}

  bool Listen(const Address& address, int family) {
    const std::string host(absl::StripSuffix(absl::StripPrefix(address.host, "["), "]"));
    const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), std::to_string(address.port).c_str(), &hints, &found) != 0) {
      return false;
    }
    const absl::Cleanup release = [&] { freeaddrinfo(found); };
    unsigned flags = MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC;
    if (family == AF_INET6) flags |= MHD_USE_DUAL_STACK;
    daemon_.reset(MHD_start_daemon(flags, address.port, nullptr, nullptr, &OnRequest, this,
                                   MHD_OPTION_SOCK_ADDR, found->ai_addr,
                                   MHD_OPTION_CONNECTION_LIMIT, kMaxConnections,
                                   MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END));
    if (!daemon_) return false;
    address_ = fmt::format("{}:{}", address.host,
                           MHD_get_daemon_info(daemon_.get(), MHD_DAEMON_INFO_BIND_PORT)->port);
    return true;
  }

  const std::string& address() const override { return address_; }

 private:
  static MHD_Result OnRequest(void* self, MHD_Connection* connection, const char* path,
                              const char* method, const char*, const char*, size_t*, void**) {
    if (std::string_view(path) != "/metrics") {
      return Respond(connection, MHD_HTTP_NOT_FOUND, "see /metrics\n");
    }
    if (std::string_view(method) != MHD_HTTP_METHOD_GET) {
      return Respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "use GET\n");
    }
    return Respond(connection, MHD_HTTP_OK, static_cast<MetricsEndpoint*>(self)->Scrape());
  }

  std::string Scrape() {
    const auto start = std::chrono::steady_clock::now();
    const prometheus::TextSerializer serializer;
    std::string text =
        serializer.Serialize(own_.Collect()) + serializer.Serialize(source_->Collect());
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    latencies_.Observe(took.count());
    bytes_.Increment(static_cast<double>(text.size()));
    scrapes_.Increment();
    return text;
  }

  prometheus::Counter& AddCounter(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(own_).Add({});
  }

  const std::unique_ptr<prometheus::Collectable> source_;
  prometheus::Registry own_;
  prometheus::Counter& bytes_ =
      AddCounter("exposer_transferred_bytes_total", "Bytes sent to scrapers");
  prometheus::Counter& scrapes_ = AddCounter("exposer_scrapes_total", "Scrapes served");
  prometheus::Summary& latencies_ =
      prometheus::BuildSummary()
          .Name("exposer_request_latencies")
          .Help("Time to serve a scrape, in microseconds")
          .Register(own_)
          .Add({}, prometheus::Summary::Quantiles{{0.5, 0.05}, {0.9, 0.01}, {0.99, 0.001}});
  std::string address_;
  // Last, since its thread uses the rest.
  std::unique_ptr<MHD_Daemon, void (*)(MHD_Daemon*)> daemon_{nullptr, MHD_stop_daemon};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Metrics>> ServeMetrics(
    const Address& address, std::unique_ptr<prometheus::Collectable> source) {
  auto endpoint = std::make_unique<MetricsEndpoint>(std::move(source));
  if (endpoint->Listen(address, address.host.starts_with('[') ? AF_INET6 : AF_INET))
    return endpoint;
  return Error(absl::StatusCode::kUnavailable,
               "cannot serve metrics on {}:{}: the port is taken or privileged, or the address is "
               "not this machine's",
               address.host, address.port);
}

}  // namespace farstep::cli
