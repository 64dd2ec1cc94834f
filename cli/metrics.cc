#include "cli/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <map>
#include <vector>

#include "cli/metrics_endpoint.h"
#include "cli/readers.h"
#include "common/base/status.h"
#include "common/net/address.h"

namespace farstep::cli {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricFamily;

// Of a job's readers, only those furthest behind have series of their own.
constexpr size_t kMostReaderLabels = 16;

double InSeconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

// Adds samples that have some labels in common. A name that ends in "_total" is a counter's.
struct Sampler {
  void operator()(const std::string& suffix, const char* help, double value,
                  const Labels& more = {}) const {
    const std::string name = prefix + suffix;
    auto family = std::ranges::find(families, name, &MetricFamily::name);
    if (family == families.end()) {
      using enum prometheus::MetricType;
      family = families.insert(family, {name, help, name.ends_with("_total") ? Counter : Gauge});
    }
    prometheus::ClientMetric& metric = family->metric.emplace_back();
    metric.label = labels;
    metric.label.insert(metric.label.end(), more.begin(), more.end());
    metric.counter.value = metric.gauge.value = value;
  }

  std::vector<MetricFamily>& families;
  std::string prefix;
  Labels labels;
};

void AddReaders(const v1::JobSummary& job, const Sampler& add) {
  add("readers", "Readers that have called in the last 15 minutes", job.readers_size());
  add("reader_bytes_total", "Weights and deltas sent to readers", job.reader_bytes());
  add("leases_lost_total", "Leases whose version was replaced", job.leases_lost());
  const std::optional<int64_t> published = PublishedStep(job);
  if (!published) return;
  add("published_step", "The step of the newest published version", *published);
  // A label that several readers share stands for the slowest.
  std::map<std::string, int64_t> steps;
  for (const v1::ReaderSummary& reader : job.readers()) {
    if (!StepOf(reader)) continue;
    int64_t& step =
        steps.try_emplace(Printable(reader.name().label()), reader.step()).first->second;
    step = std::min(step, reader.step());
  }
  std::vector<std::pair<std::string, int64_t>> slowest(steps.begin(), steps.end());
  std::ranges::stable_sort(slowest, {}, [](const auto& entry) { return entry.second; });
  slowest.resize(std::min(slowest.size(), kMostReaderLabels));
  for (const auto& [label, step] : slowest) {
    add("reader_step", "The step that a reader has last read", step, {{"reader", label}});
    add("reader_lag_steps", "How far that is behind the newest published version",
        LagBehind(*published, step), {{"reader", label}});
  }
}

void AddReplicas(const v1::JobSummary& job, const server::JobStats& done, const Sampler& add) {
  const auto given_up = std::ranges::count(job.view().members(), true, &v1::Member::given_up);
  add("replicas", "The copies that each chunk should have", job.has_view() ? 2 : 1);
  add("servers", "Servers that the job counts on", job.servers_size() - given_up);
  add("servers_given_up_total", "Servers that have failed, or that the job has left", given_up);
  add("unreplicated_bytes", "State of the whole job that should have two copies, and has one",
      job.unreplicated_bytes());
  add("forwarded_bytes_total", "Gradients received from other servers", done.forwarded_bytes);
  add("fetched_bytes_total", "State copied from other servers", done.fetched_bytes);
}

void AddJob(const v1::JobSummary& job, const server::JobStats& done,
            std::vector<MetricFamily>& families) {
  // "job" is Prometheus's own label. Unnamed jobs can share a name, so the id is needed too.
  const Sampler add{
      families,
      "farstep_job_",
      {{"job_name", Printable(job.name())}, {"job_id", fmt::format("{:016x}", job.id())}}};
  const Clock::time_point now = Clock::now();
  add("age_seconds", "Time since the job came to this server", InSeconds(now - done.created));
  add("memory_bytes", "What the job takes from this server's budget", job.memory());
  add("spilled_bytes", "What the job has on this server's disk", job.spilled());
  add("parameters", "Parameters on this server, without backups", job.parameters());
  add("ranks", "Ranks of the job's latest launch", job.ranks());
  add("ranks_attached", "Ranks that are connected", job.holders());
  add("step", "The job's step count", job.step());
  add("steps_total", "Steps applied on this server", done.steps);
  add("skips_total", "Steps skipped for a gradient that was not finite", done.skips);
  add("skips_in_a_row", "Steps skipped since one was applied", done.skips_in_a_row);
  add("loss_scale", "The scale of the next backward pass", done.loss_scale);
  add("retries_total", "Pushes and commits that arrived a second time", done.repeats);
  add("takeovers_total", "Launches that have taken the job over", done.takeovers);
  add("pushed_bytes_total", "Gradients received from trainers", done.gradient_bytes);
  add("pulled_bytes_total", "Weights and deltas sent", done.weight_bytes);
  if (job.early_weights()) {
    for (const auto& [outcome, count] :
         {std::pair("used", done.predicted), std::pair("wasted", done.mispredicted)}) {
      add("predicted_weights_total", "Early weights that were computed before their commit", count,
          {{"outcome", outcome}});
    }
  }
  for (const auto& [phase, timer] :
       {std::pair("push", done.push), std::pair("decide", done.decide),
        std::pair("update", done.update), std::pair("pull", done.pull)}) {
    add("phase_seconds_total", "Time from the first to the last event of each step's phase",
        InSeconds(timer.total()), {{"phase", phase}});
  }
  AddReplicas(job, done, add);
  AddReaders(job, add);
  add("failed_saves_total", "Saves that have left no checkpoint", done.failed_saves);
  if (!done.checkpoint) return;
  add("checkpoint_step", "The step of the last whole checkpoint", done.checkpoint->step);
  add("checkpoint_age_seconds", "Age of the state in the last whole checkpoint",
      InSeconds(now - done.checkpoint->taken));
}

class Collector final : public prometheus::Collectable {
 public:
  Collector(server::Server& server, const server::Listener& listener)
      : server_(server), listener_(listener) {}

  std::vector<MetricFamily> Collect() const override {
    v1::DescribeReply own;
    if (!server_.Invoke({.request = v1::DescribeRequest(), .reply = own}).ok()) return {};
    std::vector<MetricFamily> families;
    const Sampler add{families, "farstep_"};
    add("build_info", "Always 1", 1, {{"version", own.version()}, {"isa", own.instruction_set()}});
    add("uptime_seconds", "Time since the server started", InSeconds(Clock::now() - started_));
    add("threads", "Update threads", own.threads());
    add("jobs", "Jobs on this server", own.jobs_size());
    add("draining", "1 while the server is being drained",
        own.draining() != v1::DRAINING_NO ? 1 : 0);
    add("memory_budget_bytes", "The budget for all jobs", own.memory_budget());
    add("memory_used_bytes", "What jobs take from the budget", own.memory_used());
    add("memory_free_bytes", "What could be admitted now", own.memory_free());
    const v1::Spill& disk = own.spill();
    add("spill_budget_bytes", "The disk's budget for all jobs", disk.budget());
    add("spill_used_bytes", "What jobs take from the disk's budget", disk.used());
    add("spill_free_bytes", "What could be reserved on the disk now", disk.free());
    add("spill_read_bytes_total", "Read from the disk", disk.read());
    add("spill_written_bytes_total", "Written to the disk", disk.written());
    add("spill_errors_total", "Transfers that failed, and corrupt blocks", disk.errors());
    const server::AdmissionControl::Totals admission = listener_.admission();
    add("in_flight_bytes", "Charged for the calls that are under way", admission.bytes);
    add("busy_refusals_total", "Calls refused for a limit on traffic", admission.refusals);
    const auto activities = server_.Activities();
    for (const v1::JobSummary& job : own.jobs()) {
      const auto found = activities.find(job.id());
      if (found != activities.end()) AddJob(job, found->second, families);
    }
    return families;
  }

 private:
  server::Server& server_;
  const server::Listener& listener_;
  const Clock::time_point started_ = Clock::now();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Metrics>> Metrics::Start(const std::string& address,
                                                        server::Server& server,
                                                        const server::Listener& listener) {
  FARSTEP_ASSIGN_OR_RETURN(const Address parsed, ParseAddress(address));
  return ServeMetrics(parsed, std::make_unique<Collector>(server, listener));
}

}  // namespace farstep::cli
