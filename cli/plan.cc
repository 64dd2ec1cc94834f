// `farstep plan`: prints an estimate.

#include <array>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/model_size.h"
#include "cli/table.h"
#include "common/base/bytes.h"
#include "common/base/status.h"

namespace farstep::cli {
namespace {

struct Wording {
  const char* key;
  const char* advice;
};

const Wording& WordingOf(Bottleneck bottleneck) {
  static constexpr std::array<Wording, 5> kWordings = {{
      {"compute", "compute: the transfers hide behind it"},
      {"trainer_link", "the trainers' links; faster links or longer passes help"},
      {"server_links", "the servers' links; more servers help"},
      {"update", "the update; more servers, or more memory bandwidth in each, help"},
      {"disk", "the servers' disks; more memory, more servers or faster disks help"},
  }};
  return kWordings[static_cast<int>(bottleneck)];
}

// What would put fewer bytes on the trainers' links, if they are the bottleneck.
const char* Saving(const Scenario& scenario, const Estimate::Step& step) {
  if (step.bottleneck != Bottleneck::kTrainerLink) return "";
  if (!step.waits_for_pushes) return scenario.fp32 ? "" : ", as do delta pulls";
  const bool repeated = scenario.micro_batches > 1 && !scenario.accumulate_on_trainer;
  return repeated ? ", as does --accumulate-on trainer" : "";
}

std::string Counted(int count, const char* noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void PrintAssumptions(const Scenario& scenario, const Estimate& estimate) {
  const Estimate::Servers& servers = estimate.servers;
  const auto gigabits = [](double rate) { return fmt::format("{:g} Gb/s", rate * 8e-9); };
  PrintTable(
      {{"model", fmt::format("{} parameters in {} bits, {} trained", scenario.model.parameters,
                             scenario.fp32 ? 32 : 16, estimate.trainable)},
       {"trainers", fmt::format("{} with {} and {}, {}", Counted(scenario.nodes, "node"),
                                Counted(scenario.gpus, "GPU"), gigabits(scenario.link),
                                scenario.sharded ? "sharded" : "replicated")},
       {"servers", fmt::format("{} with {} and {}, updating {:g} B parameters/s", servers.count,
                               FormatBytes(scenario.server_memory),
                               gigabits(scenario.server_link.value_or(scenario.link)),
                               scenario.update_rate / 1e9)},
       {"needed", fmt::format("{} to hold {} bytes per parameter, {} to fill the trainers' links",
                              Counted(servers.for_memory, "server"), servers.bytes_per_parameter,
                              servers.for_links)}});
}

void PrintMemory(const Scenario& scenario, const Estimate& estimate) {
  std::vector<Row> rows = {{"MEMORY", "PLAIN", "OVERLAP", "HOLDS"}};
  const auto add = [&](const char* place, ByMode<int64_t> bytes, const std::string& contents) {
    rows.push_back({place, FormatBytes(bytes.plain), FormatBytes(bytes.overlap), contents});
  };
  const int64_t spilled = estimate.servers.spilled;
  add("each server", {estimate.servers.resident, estimate.servers.resident},
      FormatBytes(estimate.servers.state - spilled) + " of state, and the process");
  if (scenario.server_spill > 0) {
    add("each server's disk", {spilled, spilled},
        fmt::format("masters and moments, read and written at {:g} GB/s",
                    scenario.disk_rate / 1e9));
  }
  const char* model = "weights, gradients and buffers; add activations";
  add("each trainer host", estimate.host, scenario.gpus > 0 ? "Farstep's buffers" : model);
  if (scenario.gpus > 0) add("each GPU", estimate.gpu, model);
  PrintTable(rows);
}

void PrintStep(const Scenario& scenario, const Estimate::Step& step) {
  fmt::print("push {:.3g} s, update {:.3g} s, pull {:.3g} s\n", step.push, step.update, step.pull);
  if (scenario.micro_batches > 1 && !scenario.accumulate_on_trainer) {
    fmt::print("With overlap, each of the {} micro-batches is pushed.\n", scenario.micro_batches);
  }
  if (scenario.compute == 0) {
    return fmt::print(
        "Without overlap they add {:.3g} s to a step. Give --step-time to see what overlap "
        "hides.\n",
        step.total.plain);
  }
  std::vector<Row> rows = {{"STEP", "TIME", "AGAINST COMPUTE"}};
  for (const auto& [mode, seconds] :
       {std::pair("plain", step.total.plain), std::pair("overlap", step.total.overlap),
        std::pair("delayed update", step.delayed)}) {
    rows.push_back({mode, fmt::format("{:.2f} s", seconds),
                    fmt::format("{:.2f}x", seconds / scenario.compute)});
  }
  fmt::print("\n");
  PrintTable(rows);
  fmt::print("\nWith overlap, the bottleneck is {}{}.\n", WordingOf(step.bottleneck).advice,
             Saving(scenario, step));
}

nlohmann::ordered_json ToJson(const Scenario& scenario, const Estimate& estimate) {
  const auto both = [](ByMode<int64_t> bytes) {
    return nlohmann::ordered_json{{"plain", bytes.plain}, {"overlap", bytes.overlap}};
  };
  const Estimate::Servers& servers = estimate.servers;
  const Estimate::Step& step = estimate.step;
  return {{"parameters", scenario.model.parameters},
          {"trainable", estimate.trainable},
          {"servers",
           {{"count", servers.count},
            {"for_memory", servers.for_memory},
            {"for_links", servers.for_links}}},
          {"memory",
           {{"server", servers.resident},
            {"server_state", servers.state},
            {"server_disk", servers.spilled},
            {"trainer_host", both(estimate.host)},
            {"gpu", both(estimate.gpu)}}},
          {"seconds",
           {{"compute", scenario.compute},
            {"push", step.push},
            {"update", step.update},
            {"pull", step.pull},
            {"plain", step.total.plain},
            {"overlap", step.total.overlap},
            {"delayed", step.delayed}}},
          {"bottleneck", WordingOf(step.bottleneck).key}};
}

}  // namespace

absl::Status ShowPlan(const std::string& model, Scenario scenario, bool json) {
  FARSTEP_ASSIGN_OR_RETURN(scenario.model, SizeOfModel(model));
  FARSTEP_ASSIGN_OR_RETURN(const Estimate estimate, EstimateRun(scenario));
  if (json) {
    fmt::print("{}\n", ToJson(scenario, estimate).dump(2));
  } else {
    PrintAssumptions(scenario, estimate);
    fmt::print("\n");
    PrintMemory(scenario, estimate);
    fmt::print("\n");
    PrintStep(scenario, estimate.step);
  }
  std::fflush(stdout);
  const Estimate::Servers& servers = estimate.servers;
  if (servers.count >= servers.for_memory) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "each server would hold {}, and has room for {}; use at least {} servers",
               FormatBytes(servers.state), FormatBytes(servers.budget), servers.for_memory);
}

}  // namespace farstep::cli
