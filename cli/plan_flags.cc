#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cli/commands.h"
#include "cli/flags.h"
#include "common/protocol/limits.h"

namespace farstep::cli {
namespace {

std::string InMemoryBytes(const std::string& size) {
  return InBytes(size, 0x1p50, "1PiB, such as 80GiB");
}

template <typename Value>
void AddChoice(CLI::App& command, const char* name, Value& value,
               const std::map<std::string, Value>& choices, const char* help) {
  command
      .add_option_function<std::string>(
          name, [&value, choices](const std::string& given) { value = choices.at(given); }, help)
      ->check(CLI::IsMember(choices));
}

}  // namespace

void AddPlan(CLI::App& app, absl::Status& result) {
  struct Flags {
    std::string model;
    Scenario scenario;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  Scenario& run = flags->scenario;
  CLI::App& plan = *app.add_subcommand("plan", "Estimate a run's memory and step time, and advise");
  plan.add_option("model", flags->model, "A count such as 7B, a folder or a safetensors file")
      ->required();
  const auto add = [&](const char* name, auto& value, const char* help, double least, double most) {
    return plan.add_option(name, value, help)->check(Between(least, most));
  };
  const auto convert = [&](const char* name, auto& value, const char* help, const char* type,
                           const std::function<std::string(std::string)>& read) {
    plan.add_option(name, value, help)->transform(read)->type_name(type);
  };
  convert("--trainable", run.trainable, "The parameters that train (default: all)", "COUNT",
          InOnes);
  plan.add_flag("--fp32", run.fp32, "The trainers' weights have 32 bits, and not 16");
  std::map<std::string, v1::Rule> rules = {{"adamw", v1::RULE_ADAM}};
  for (int rule = 0; rule < std::ssize(kRules); ++rule) {
    if (kRules[rule].trained) rules.emplace(kRules[rule].name, static_cast<v1::Rule>(rule));
  }
  AddChoice(plan, "--optimizer", run.rule, rules, "The update rule (default: adam)");
  AddChoice(plan, "--moments", run.moments,
            {{"fp32", v1::MOMENTS_FP32}, {"bf16", v1::MOMENTS_BF16}, {"int8", v1::MOMENTS_INT8}},
            "How the servers store them, as with moments= (default: fp32)");
  plan.add_flag("--average", run.average, "The servers keep a moving average, as with average=");
  add("--nodes", run.nodes, "Trainer hosts", 1, kMaxRanks)->capture_default_str();
  add("--gpus", run.gpus, "On each of them; 0 trains on the CPU", 0, 128)->capture_default_str();
  plan.add_flag("--sharded", run.sharded, "FSDP2 over all GPUs, and not a replica on each");
  add("--step-time", run.compute, "Seconds of a step's forward and backward passes", 1e-6, 1e7);
  add("--micro-batches", run.micro_batches, "The passes of a step", 1, 1e6)->capture_default_str();
  plan.add_option_function<std::string>(
          "--accumulate-on",
          [&](const std::string& place) {
            run.accumulate_on = static_cast<Accumulation>(
                std::ranges::find(kAccumulationNames, place) - kAccumulationNames.begin());
          },
          "Where they add up, as with accumulate_on= (default: servers)")
      ->check(CLI::IsMember(
          std::vector<std::string>(kAccumulationNames.begin(), kAccumulationNames.end())));
  add("--tokens", run.tokens, "Of one micro-batch on one GPU, for the activations", 1, 1e8)
      ->capture_default_str();
  plan.add_flag("--activation-checkpointing", run.checkpointing,
                "Each layer is computed again in backward");
  convert("--device-memory", run.device_memory,
          "Stream the weights within this budget, as with device_memory=", "SIZE", InMemoryBytes);
  convert("--gpu-memory", run.gpu_memory, "Of each GPU (default: 80GiB)", "SIZE", InMemoryBytes);
  convert("--host-memory", run.host_memory, "Available on each trainer host (default: 512GiB)",
          "SIZE", InMemoryBytes);
  convert("--link", run.link, "Of each trainer host (default: 100Gb/s)", "SPEED", InBytesPerSecond);
  convert("--server-link", run.server_link, "Of each server (default: the same)", "SPEED",
          InBytesPerSecond);
  add("--delta-ratio", run.delta_ratio, "How many times deltas shrink a pull", 1, 1e3)
      ->capture_default_str();
  AddChoice(plan, "--gradients", run.gradients,
            {{"exact", Gradients::kExact}, {"int8", Gradients::kInt8}, {"int4", Gradients::kInt4}},
            "The form of a push, as with gradients= (default: exact)");
  convert("--server-memory", run.server_memory, "Available on each server (default: 512GiB)",
          "SIZE",
          [](const std::string& size) { return InBytes(size, 0x1p62, "4EiB, such as 1.5TB"); });
  convert("--server-spill", run.server_spill, "Disk for --spill on each server (default: none)",
          "SIZE", InDiskBytes);
  convert("--disk-rate", run.disk_rate, "Of that disk, for reads and for writes (default: 3GB/s)",
          "SPEED", InBytesPerSecond);
  convert("--update-rate", run.update_rate,
          "A server's parameters per second with plain Adam, from `farstep bench` (default: 4B)",
          "COUNT", InOnes);
  plan.add_flag("--early-weights", run.early_weights,
                "As with early_weights=True, in steps that clip; others wait less");
  plan.add_flag("--publish", run.publish,
                "The servers keep two versions for readers, as with publish_every=");
  add("--replicas", run.replicas, "Servers that have each chunk, as with replicas=", 1, 2)
      ->capture_default_str();
  add("--server-count", run.servers, "Servers (default: the fewest that hold the state)", 1,
      kMaxServers);
  plan.add_flag("--json", flags->json, "Print JSON");
  plan.callback(
      [flags, &result] { result = ShowPlan(flags->model, flags->scenario, flags->json); });
}

}  // namespace farstep::cli
