// `farstep plan`: prints an estimate, and the advice that follows from it.

#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "cli/activations.h"
#include "cli/advice.h"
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
  const bool pulls = step.bottleneck == Bottleneck::kTrainerLink && !step.waits_for_pushes;
  return pulls && !scenario.fp32 && step.stream == 0 ? ", as do delta pulls" : "";
}

std::string_view PlaceName(Accumulation place) {
  return kAccumulationNames[static_cast<int>(place)];
}

Moments MomentsOf(const Scenario& scenario) {
  return static_cast<Moments>(scenario.layout().moments());
}

std::string Counted(int count, const char* noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void PrintAssumptions(const Scenario& scenario, const Estimate& estimate) {
  const Estimate::Servers& servers = estimate.servers;
  const ModelShape shape = ShapeOrGuess(scenario.model);
  const auto gigabits = [](double rate) { return fmt::format("{:g} Gb/s", rate * 8e-9); };
  PrintTable(
      {{"model", fmt::format("{} parameters in {} bits, {} trained", scenario.model.parameters,
                             scenario.fp32 ? 32 : 16, estimate.trainable)},
       {"optimizer", fmt::format("{}; a checkpoint takes {}", scenario.layout().Name(),
                                 FormatBytes(estimate.checkpoint_bytes))},
       {"trainers", fmt::format("{} with {} and {}, {}", Counted(scenario.nodes, "node"),
                                Counted(scenario.gpus, "GPU"), gigabits(scenario.link),
                                scenario.sharded             ? "sharded"
                                : scenario.device_memory > 0 ? "streamed"
                                                             : "replicated")},
       {"activations", fmt::format("{} tokens in {:.0f} layers of width {:.0f}{}, {} checkpointing",
                                   scenario.tokens, shape.layers, shape.hidden,
                                   scenario.model.shape ? "" : " (a guess)",
                                   scenario.checkpointing ? "with" : "without")},
       {"servers", fmt::format("{} with {} and {}, updating {:g} B parameters/s{}", servers.count,
                               FormatBytes(scenario.server_memory),
                               gigabits(scenario.server_link.value_or(scenario.link)),
                               scenario.update_rate / 1e9,
                               scenario.layout().IsDefault() ? "" : " with plain Adam")},
       {"needed", fmt::format("{} to hold {:g} bytes per parameter, {} to fill the trainers' links",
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
    const int64_t disk = spilled + estimate.servers.copies;
    add("each server's disk", {disk, disk},
        fmt::format("state{}, read and written at {:g} GB/s", disk > spilled ? " and weights" : "",
                    scenario.disk_rate / 1e9));
  }
  const char* model = "weights, gradients and buffers";
  const bool sums = estimate.accumulate_on == Accumulation::kHost && scenario.micro_batches > 1;
  add("each trainer host", estimate.host,
      fmt::format("{}{}", scenario.gpus > 0 ? "Farstep's buffers" : model,
                  sums ? ", and the micro-batches' sum" : ""));
  if (scenario.gpus > 0) add("each GPU", estimate.gpu, model);
  const ByMode<int64_t> own = scenario.gpus > 0 ? estimate.gpu : estimate.host;
  const int64_t activations = EstimateActivations(scenario).peak;
  add("  activations", {activations, activations}, "an estimate, from a Llama's");
  add("  in all",
      {WithWorkingMemory(scenario, own.plain), WithWorkingMemory(scenario, own.overlap)},
      "with a guess at what PyTorch takes");
  PrintTable(rows);
}

void PrintStep(const Scenario& scenario, const Estimate& estimate) {
  const Estimate::Step& step = estimate.step;
  fmt::print("push {:.3g} s, update {:.3g} s, pull {:.3g} s\n", step.push, step.update, step.pull);
  if (scenario.gradients != Gradients::kExact) {
    fmt::print("In {}, a gradient takes {} in place of {}.\n", NameOf(scenario.gradients),
               FormatBytes(estimate.gradient_bytes),
               FormatBytes(estimate.trainable * scenario.element_bytes()));
  }
  if (scenario.replicas > 1) {
    fmt::print("For their replicas, the servers forward {} a step to each other.\n",
               FormatBytes(estimate.forwarded_bytes));
  }
  if (scenario.micro_batches > 1 && estimate.accumulate_on == Accumulation::kServers) {
    fmt::print("With overlap, each of the {} micro-batches is pushed.\n", scenario.micro_batches);
    fmt::print("For the Trainer, Accelerate or Lightning, pass their default: {}.\n",
               "--accumulate-on auto");
  } else if (scenario.micro_batches > 1) {
    fmt::print("The {} micro-batches add up on the {}, and are pushed once.\n",
               scenario.micro_batches, PlaceName(estimate.accumulate_on));
  }
  if (scenario.device_memory > 0) {
    fmt::print("Streaming fetches for {:.3g} s in each forward and each backward pass.\n",
               step.stream);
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
    if (scenario.device_memory > 0 && std::string_view(mode) != "overlap") continue;
    rows.push_back({mode, fmt::format("{:.2f} s", seconds),
                    fmt::format("{:.2f}x", seconds / scenario.compute)});
  }
  fmt::print("\n");
  PrintTable(rows);
  fmt::print("\nWith overlap, the bottleneck is {}{}.\n", WordingOf(step.bottleneck).advice,
             Saving(scenario, step));
  const bool links =
      step.bottleneck == Bottleneck::kTrainerLink || step.bottleneck == Bottleneck::kServerLinks;
  if (links && step.waits_for_pushes && scenario.gradients == Gradients::kExact) {
    fmt::print("Pushes are smaller with --gradients int8 or int4, which round them.\n");
  }
}

void PrintSmallerMoments(const Scenario& scenario, const Estimate& estimate) {
  const std::vector<SmallerMoments> found = SmallerMomentsFor(scenario, estimate);
  for (const auto& [moments, servers] : found) {
    fmt::print("With --moments {}, the state would fit in the memory of {}.\n", NameOf(moments),
               Counted(servers, "server"));
  }
  if (found.empty()) return;
  fmt::print("Rounded moments change the numbers, so the advice below does not assume that.\n\n");
}

// Exactly, as a flag or an argument takes it.
std::string Budget(int64_t bytes) {
  if (bytes % (1 << 30) == 0) return fmt::format("{}GiB", bytes >> 30);
  return bytes % (1 << 20) == 0 ? fmt::format("{}MiB", bytes >> 20) : fmt::format("{}B", bytes);
}

void PrintOptions(const Scenario& given, const RunAdvice& advice) {
  const Scenario& run = advice.scenario;
  const Estimate& estimate = advice.estimate;
  std::string plan = fmt::format("--server-count {}", estimate.servers.count);
  std::string python = "servers=SERVERS";
  std::string launch = "--servers SERVERS";
  const auto add = [&](const char* argument, const char* flag, std::string_view value) {
    python += fmt::format(", {}=\"{}\"", argument, value);
    launch += fmt::format(" {} {}", flag, value);
    plan += fmt::format(" {} {}", flag, value);
  };
  if (run.micro_batches > 1) add("accumulate_on", "--accumulate-on", PlaceName(run.accumulate_on));
  if (run.device_memory > 0) add("device_memory", "--device-memory", Budget(run.device_memory));
  if (run.gradients != Gradients::kExact) add("gradients", "--gradients", NameOf(run.gradients));
  if (MomentsOf(run) != Moments::kFp32) add("moments", "--moments", NameOf(MomentsOf(run)));
  if (run.average) {
    python += ", average=DECAY";
    launch += " --average DECAY";
    plan += " --average";
  }
  if (run.early_weights) {
    python += ", early_weights=True";
    launch += " --early-weights";
    plan += " --early-weights";
  }
  if (run.publish) {
    python += ", publish_every=STEPS";
    launch += " --publish-every STEPS";
    plan += " --publish";
  }
  if (run.replicas > 1) {
    python += fmt::format(", replicas={}", run.replicas);
    launch += fmt::format(" --replicas {}", run.replicas);
    plan += fmt::format(" --replicas {}", run.replicas);
  }
  if (run.sharded) plan += " --sharded";
  if (run.checkpointing) plan += " --activation-checkpointing";

  const char* layout = given.sharded ? ", do not shard the model" : "";
  if (run.sharded) layout = ", shard the model with FSDP2";
  if (run.device_memory > 0) layout = ", stream the weights";
  fmt::print("Use {}{}{}.\n", Counted(estimate.servers.count, "server"), layout,
             run.checkpointing ? ", and checkpoint the activations" : "");
  if (run.replicas > 1 && estimate.servers.count == estimate.servers.for_memory) {
    fmt::print(
        "With one more, or a spare, the job would regain its second copies after a failure, and a "
        "server could be drained without --degrade.\n");
  }
  if (given.early_weights && !run.early_weights) {
    fmt::print(
        "Leave early weights off: here they gain too little, or the servers lack the room.\n");
  } else if (run.early_weights && run.compute > 0) {
    fmt::print(
        "Forward would wait for the update, so use early weights: {} more bytes per parameter on "
        "the servers.\n",
        run.element_bytes());
  }
  if (advice.from_files) {
    fmt::print(
        "A host has no room for each rank's copy of the model, so build that on the meta "
        "device.\n");
    python += ", init_from=FOLDER";
    launch += " --init-from FOLDER";
  }
  const int64_t weights = run.model.parameters * run.element_bytes();
  if ((run.sharded || run.device_memory > 0) && estimate.host_total + weights > run.host_memory) {
    fmt::print("Nor is there room to gather it for a framework's own save; use checkpoint=.\n");
  }
  const bool gpus = run.gpus > 0;
  fmt::print("Each {} then needs about {} of its {}", gpus ? "GPU" : "trainer host",
             FormatBytes(gpus ? estimate.gpu_total : estimate.host_total),
             FormatBytes(gpus ? run.gpu_memory : run.host_memory));
  if (run.compute > 0) {
    fmt::print(", and a step {:.2f} times its compute", estimate.step.total.overlap / run.compute);
  }
  fmt::print(".\n");
  PrintTable({{"  farstep plan", plan}, {"  Python", python}, {"  farstep run", launch}});
}

void PrintAdvice(const Scenario& given, const Estimate& estimate, const RunAdvice& advice) {
  if (const std::vector<std::string> found = Shortfalls(given, estimate); !found.empty()) {
    fmt::print("As given, the run does not fit: {}.\n", absl::StrJoin(found, "; "));
  }
  const Scenario& run = advice.scenario;
  const char* device = run.gpus > 0 ? "GPU" : "trainer host";
  switch (advice.verdict) {
    case Verdict::kUse:
      return PrintOptions(given, advice);
    case Verdict::kNotNeeded:
      return fmt::print(
          "Farstep will not help this run: {}{}{} fits.\nEach {} then needs "
          "about {}, and no step waits for a server.\n",
          run.sharded ? "with FSDP2, " : "",
          run.checkpointing ? "with checkpointed activations, " : "",
          run.rule == v1::RULE_LION ? "a stock Lion" : "PyTorch's own optimizer", device,
          FormatBytes(advice.without_farstep));
    case Verdict::kNothingFits:
      return fmt::print(
          "Farstep will not help this run: it does not fit, even sharded or streamed, and with "
          "checkpointed activations.\nUse fewer --tokens, or more memory.\n");
  }
}

nlohmann::ordered_json ToJson(const RunAdvice& advice) {
  static constexpr std::array kVerdicts = {"use", "not_needed", "nothing_fits"};
  nlohmann::ordered_json json = {{"verdict", kVerdicts[static_cast<int>(advice.verdict)]}};
  if (advice.verdict == Verdict::kNothingFits) return json;
  const Scenario& run = advice.scenario;
  json["sharded"] = run.sharded;
  json["activation_checkpointing"] = run.checkpointing;
  if (advice.verdict == Verdict::kNotNeeded) {
    json["memory"] = advice.without_farstep;
    return json;
  }
  json["server_count"] = advice.estimate.servers.count;
  json["accumulate_on"] = PlaceName(run.accumulate_on);
  json["device_memory"] =
      run.device_memory > 0 ? nlohmann::ordered_json(run.device_memory) : nullptr;
  json["early_weights"] = run.early_weights;
  json["init_from"] = advice.from_files;
  json["seconds"] = advice.estimate.step.total.overlap;
  return json;
}

nlohmann::ordered_json ToJson(const Scenario& scenario, const Estimate& estimate,
                              const RunAdvice& advice) {
  const Activations activations = EstimateActivations(scenario);
  const auto both = [](ByMode<int64_t> bytes) {
    return nlohmann::ordered_json{{"plain", bytes.plain}, {"overlap", bytes.overlap}};
  };
  const Estimate::Servers& servers = estimate.servers;
  const Estimate::Step& step = estimate.step;
  auto smaller = nlohmann::ordered_json::array();
  for (const auto& [moments, count] : SmallerMomentsFor(scenario, estimate)) {
    smaller.push_back({{"moments", NameOf(moments)}, {"server_count", count}});
  }
  return {{"parameters", scenario.model.parameters},
          {"trainable", estimate.trainable},
          {"optimizer", kRules[scenario.rule].name},
          {"moments", NameOf(MomentsOf(scenario))},
          {"average", scenario.average},
          {"publish", scenario.publish},
          {"replicas", scenario.replicas},
          {"forwarded_bytes", estimate.forwarded_bytes},
          {"checkpoint_bytes", estimate.checkpoint_bytes},
          {"gradients", NameOf(scenario.gradients)},
          {"gradient_bytes", estimate.gradient_bytes},
          {"servers",
           {{"count", servers.count},
            {"for_memory", servers.for_memory},
            {"for_links", servers.for_links}}},
          {"memory",
           {{"server", servers.resident},
            {"server_state", servers.state},
            {"server_disk", servers.spilled + servers.copies},
            {"trainer_host", both(estimate.host)},
            {"gpu", both(estimate.gpu)},
            {"activations", {{"saved", activations.saved}, {"peak", activations.peak}}},
            {"trainer_host_total", estimate.host_total},
            {"gpu_total", estimate.gpu_total}}},
          {"seconds",
           {{"compute", scenario.compute},
            {"push", step.push},
            {"update", step.update},
            {"pull", step.pull},
            {"stream", step.stream},
            {"plain", step.total.plain},
            {"overlap", step.total.overlap},
            {"delayed", step.delayed}}},
          {"bottleneck", WordingOf(step.bottleneck).key},
          {"accumulate_on", PlaceName(estimate.accumulate_on)},
          {"fits", Fits(scenario, estimate)},
          {"smaller_moments", smaller},
          {"advice", ToJson(advice)}};
}

}  // namespace

absl::Status ShowPlan(const std::string& model, Scenario scenario, bool json) {
  FARSTEP_ASSIGN_OR_RETURN(scenario.model, SizeOfModel(model));
  FARSTEP_ASSIGN_OR_RETURN(const Estimate estimate, EstimateRun(scenario));
  const RunAdvice advice = Advise(scenario, estimate);
  if (json) {
    fmt::print("{}\n", ToJson(scenario, estimate, advice).dump(2));
  } else {
    PrintAssumptions(scenario, estimate);
    fmt::print("\n");
    PrintMemory(scenario, estimate);
    fmt::print("\n");
    PrintStep(scenario, estimate);
    fmt::print("\n");
    PrintSmallerMoments(scenario, estimate);
    PrintAdvice(scenario, estimate, advice);
  }
  std::fflush(stdout);
  const Estimate::Servers& servers = estimate.servers;
  if (servers.count >= servers.for_memory) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "each server would hold {}, and has room for {}; use at least {} servers",
               FormatBytes(servers.state), FormatBytes(servers.budget), servers.for_memory);
}

}  // namespace farstep::cli
