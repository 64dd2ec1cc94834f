#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/str_join.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/python.h"
#include "cli/settings.h"
#include "common/base/status.h"
#include "common/net/address.h"

namespace farstep::cli {
namespace {

// Each subcommand's callback leaves its result here.
struct Invocation {
  absl::Status result;
  ServeFlags serve;
  // One each: CLI11 fills a command's flags from the environment even if another command runs.
  ClientFlags status;
  ClientFlags remove;
  ClientFlags confirm;
  ClientFlags drain_client;
  ClientFlags move_client;
  ClientFlags save_client;
  ClientFlags export_client;
  ClientFlags bench_client;
  ClientFlags doctor{.servers = ""};
  std::string config;
  std::string root = "/";
  bool watch = false;
  double interval = 2;
  DrainFlags drain;
  MoveFlags move;
  SaveFlags save;
  BenchFlags bench;
  std::string transport = "auto";
  ExportFlags exported;
  bool json = false;
  std::string job;
  std::string checkpoint;
};

std::string CheckAddress(const std::string& text) { return MessageOf(ParseAddress(text).status()); }

void AddServeFlags(CLI::App& serve, ServeFlags& flags) {
  serve.add_option("--listen", flags.listen, "Address to listen on; port 0 picks a free port")
      ->type_name("HOST:PORT")
      ->check(CheckAddress)
      ->capture_default_str();
  serve
      .add_option("--memory", flags.memory,
                  "Budget for all jobs, such as 200GiB (default: what the host and cgroup allow)")
      ->transform([](const std::string& size) {
        return InBytes(size, 0x1p62, "4EiB, such as 1.5GiB or 200GB");
      })
      ->type_name("SIZE");
  serve
      .add_option("--reserve", flags.reserve,
                  "What the default budget leaves for traffic, beside 1% (default: 256MiB)")
      ->transform(
          [](const std::string& size) { return InBytes(size, 0x1p40, "1TiB, such as 3GiB"); })
      ->type_name("SIZE");
  serve
      .add_option("--threads", flags.threads,
                  "Update threads (default: the CPUs that affinity and the cgroup allow)")
      ->check(CLI::Range(1, 4096));
  serve.add_option("--isa", flags.isa,
                   "Instruction set: avx512, avx2, sse4, neon or scalar (default: the best)");
  serve
      .add_option("--abandon-after", flags.abandon_after,
                  "Seconds for which an unnamed job is kept once its trainers are gone")
      ->check(Between(0, 1e7))
      ->capture_default_str();
  AddFile(serve, "--data-dir", flags.data_dir,
          "The one folder in which this server may read and write checkpoints")
      ->type_name("DIR");
  AddFile(serve, "--spill-dir", flags.spill_dir,
          "A folder on a local NVMe disk, for the state that does not fit in --memory")
      ->type_name("DIR");
  serve.add_option("--spill", flags.spill, "Budget there, such as 4TB (default: what is free)")
      ->transform(InDiskBytes)
      ->type_name("SIZE");
  Credentials& files = flags.credentials;
  AddFile(serve, "--token-file", files.token_file, "Holds the word that every call must carry");
  AddFile(serve, "--read-token-file", flags.read_token_file,
          "Holds a second word, good only for reading published weights and status");
  AddFile(serve, "--tls-cert", files.tls_cert, "This server's certificate chain; turns TLS on");
  AddFile(serve, "--tls-key", files.tls_key, "The certificate's key");
  AddFile(serve, "--tls-client-ca", files.tls_ca,
          "Admit only clients that this authority has signed");
  AddFile(serve, "--tls-peer-ca", flags.tls_peer_ca,
          "Has signed the other servers, which this one calls for replicas and moves; by default "
          "--tls-client-ca");
  serve
      .add_option("--failure-domain", flags.failure_domain,
                  "Servers with the same one never get both copies of a chunk if there are others; "
                  "by default this machine")
      ->type_name("NAME");
  serve.add_flag("--insecure", flags.insecure,
                 "Admit anyone, even on an address other than loopback");
  serve.add_flag("--ucx", flags.ucx,
                 "Offer UCX (RDMA), which is neither encrypted nor authenticated");
  serve.add_flag("--no-shm", flags.no_shm, "Offer no shared memory to trainers on this host");
  serve.add_option("--log-format", flags.log_format, "Of the log on standard error")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case))
      ->capture_default_str();
  serve
      .add_option("--metrics-listen", flags.metrics_listen,
                  "Serve Prometheus metrics at /metrics, to anyone (default: off)")
      ->type_name("HOST:PORT")
      ->check(CheckAddress);
  serve.add_option("--config", "TOML whose keys are these flags (default: $FARSTEP_CONFIG)")
      ->type_name("FILE")
      ->configurable(false);
}

// As a server would read them that is given no flag but `config`, which may be empty.
ServeSettings ReadSettings(const std::string& config) {
  ServeFlags flags;
  CLI::App serve;
  AddServeFlags(serve, flags);
  AcceptWrittenNumbers(serve);
  if (!config.empty()) serve.get_option("--config")->add_result(config);
  FARSTEP_RETURN_IF_ERROR(ApplySettings(serve));
  flags.stray_variables = StrayVariables(serve);
  if (serve.count_all() == 0 && flags.stray_variables.empty()) return std::nullopt;
  return flags;
}

void AddServe(CLI::App& app, Invocation& invocation) {
  ServeFlags& flags = invocation.serve;
  CLI::App& serve = *app.add_subcommand("serve", "Hold optimizer state and run its updates");
  AddServeFlags(serve, flags);
  serve.footer(
      "A flag that is left out is read from its variable, such as FARSTEP_SERVE_DATA_DIR,\n"
      "or else from the file, as in data-dir = \"/var/lib/farstep\".");
  serve.callback([&] {
    flags.stray_variables = StrayVariables(serve);
    invocation.result = ApplySettings(serve);
    if (invocation.result.ok()) invocation.result = Serve(flags);
  });
}

void AddConnectionFlags(CLI::App& command, ClientFlags& flags) {
  command.add_option("--timeout", flags.timeout, "Seconds to wait for a server")
      ->check(Between(0.001, 1e7))
      ->capture_default_str();
  Credentials& files = flags.credentials;
  AddFile(command, "--token-file", files.token_file, "Holds the servers' token")
      ->envname("FARSTEP_TOKEN_FILE");
  AddFile(command, "--tls-ca", files.tls_ca,
          "The authority that has signed the servers' certificates; turns TLS on")
      ->envname("FARSTEP_TLS_CA");
  AddFile(command, "--tls-cert", files.tls_cert, "This client's certificate, for mutual TLS")
      ->envname("FARSTEP_TLS_CERT");
  AddFile(command, "--tls-key", files.tls_key, "The certificate's key")->envname("FARSTEP_TLS_KEY");
}

void AddClientFlags(CLI::App& command, ClientFlags& flags) {
  command.add_option("--servers", flags.servers, "Servers to ask")
      ->type_name("HOST:PORT,...")
      ->envname("FARSTEP_SERVERS")
      ->capture_default_str();
  AddConnectionFlags(command, flags);
}

void AddStatus(CLI::App& app, Invocation& invocation) {
  CLI::App& status = *app.add_subcommand("status", "Show servers, their memory and their jobs");
  AddClientFlags(status, invocation.status);
  status.add_flag("--json", invocation.json, "Print JSON");
  CLI::Option* watch = status.add_flag("--watch", invocation.watch, "Go on until Ctrl-C");
  status.add_option("--interval", invocation.interval, "Seconds between looks")
      ->check(Between(0.01, 1e7))
      ->needs(watch)
      ->capture_default_str();
  status.callback([&] {
    invocation.result = invocation.watch
                            ? WatchStatus(invocation.status, invocation.interval, invocation.json)
                            : ShowStatus(invocation.status, invocation.json);
  });
}

void AddDrain(CLI::App& app, Invocation& invocation) {
  DrainFlags& flags = invocation.drain;
  CLI::App& drain = *app.add_subcommand("drain", "Empty a server, while its jobs go on elsewhere");
  drain.footer(
      "A job with replicas leaves in the course of its steps. Any other pauses while it is moved.\n"
      "Even if this fails, the server takes no new job until it is restarted, or until --undo.");
  drain.add_option("server", invocation.drain_client.servers, "The server to empty")
      ->type_name("HOST:PORT")
      ->required();
  CLI::Option* to =
      drain.add_option("--to", flags.to, "Further servers for its jobs, as trainers reach them")
          ->type_name("HOST:PORT,...");
  CLI::Option* degrade = drain.add_flag(
      "--degrade", flags.degrade, "A job with nowhere else for its second copies goes on with one");
  drain.add_option("--wait", flags.wait, "Seconds after which to give up")
      ->check(Between(0.001, 1e7))
      ->capture_default_str();
  drain.add_flag("--undo", flags.undo, "Let the server take jobs again")
      ->excludes(to)
      ->excludes(degrade);
  AddConnectionFlags(drain, invocation.drain_client);
  drain.callback([&] { invocation.result = Drain(invocation.drain_client, flags); });
}

void AddDoctor(CLI::App& app, Invocation& invocation) {
  CLI::App& doctor = *app.add_subcommand("doctor", "Check this host, and its way to the servers");
  AddClientFlags(doctor, invocation.doctor);
  AddFile(doctor, "--config", invocation.config, "A server's settings (default: $FARSTEP_CONFIG)");
  doctor.add_option("--root", invocation.root, "Where /proc, /sys and /dev are found")
      ->check(CLI::ExistingDirectory)
      ->capture_default_str();
  doctor.add_flag("--json", invocation.json, "Print JSON");
  doctor.callback([&] {
    invocation.result = Doctor(invocation.doctor, ReadSettings(invocation.config), invocation.root,
                               invocation.json);
  });
}

void AddBench(CLI::App& app, Invocation& invocation) {
  BenchFlags& flags = invocation.bench;
  CLI::App& bench =
      *app.add_subcommand("bench", "Measure the links and the servers from this host");
  AddClientFlags(bench, invocation.bench_client);
  static const std::map<std::string, Transport> kTransports = {{"auto", Transport::kAuto},
                                                               {"grpc", Transport::kGrpc},
                                                               {"shm", Transport::kShm},
                                                               {"ucx", Transport::kUcx}};
  // Not by envname: CLI11 would check the variable whichever command runs.
  if (const char* name = std::getenv("FARSTEP_TRANSPORT"); name != nullptr && *name != 0) {
    invocation.transport = name;
  }
  bench
      .add_option("--transport", invocation.transport,
                  "What carries the data (default: $FARSTEP_TRANSPORT, else auto)")
      ->check(CLI::IsMember(kTransports));
  bench
      .add_option("--size", flags.size,
                  "Of the bf16 weights; a server needs seven times as much (default: 256MiB)")
      ->transform(
          [](const std::string& size) { return InBytes(size, 0x1p32, "4GiB, such as 64MiB"); })
      ->type_name("SIZE");
  bench.add_option("--rounds", flags.rounds, "Steps to time")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  bench.add_flag("--json", invocation.json, "Print JSON");
  bench.callback([&] {
    const std::string wrong = CLI::IsMember(kTransports)(invocation.transport);
    if (!wrong.empty()) throw CLI::ValidationError("FARSTEP_TRANSPORT", wrong);
    flags.transport = kTransports.at(invocation.transport);
    invocation.result = Bench(invocation.bench_client, flags, invocation.json);
  });
}

void AddExportFlags(CLI::App& command, ExportFlags& flags) {
  command.add_option("out", flags.out, "A folder that is new or empty")->required();
  command.add_option("--dtype", flags.dtype, "Of the trained tensors (default: as they trained)")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  CLI::Option* base = AddFile(command, "--base", flags.base,
                              "The model's folder, for its config, frozen tensors and ties")
                          ->type_name("MODEL_DIR");
  command
      .add_option("--new", flags.fresh, "Trained tensors that the base has not, such as 'score.*'")
      ->type_name("PATTERN")
      ->allow_extra_args(false)
      ->needs(base);
  command.add_flag("--average", flags.average, "Write the moving average in place of the masters");
}

void AddJob(CLI::App& app, Invocation& invocation) {
  CLI::App& job = *app.add_subcommand("job", "Manage jobs")->require_subcommand(1);
  CLI::App& remove = *job.add_subcommand("rm", "Free a job and its state, even if it is in use");
  remove.add_option("name", invocation.job, "The job's name or id")->required();
  AddClientFlags(remove, invocation.remove);
  remove.callback([&] { invocation.result = RemoveJob(invocation.remove, invocation.job); });

  CLI::App& move = *job.add_subcommand("move", "Put a job on other servers, between two steps");
  move.add_option("name", invocation.job, "The job's name or id")->required();
  move.add_option("--to", invocation.move.to, "All of its new servers, as its trainers reach them")
      ->type_name("HOST:PORT,...")
      ->required();
  move.add_option("--wait", invocation.move.wait, "Seconds to wait for the trainers' next step")
      ->check(Between(0.001, 1e7))
      ->capture_default_str();
  AddClientFlags(move, invocation.move_client);
  move.callback([&] {
    invocation.result = MoveJob(invocation.move_client, invocation.job, invocation.move);
  });

  const auto add_wait = [&](CLI::App& command) {
    command
        .add_option("--wait", invocation.save.wait, "Seconds that the save may make no progress")
        ->check(Between(0.001, 1e7))
        ->capture_default_str();
  };
  CLI::App& save = *job.add_subcommand("save", "Save a job's last step, while it trains or after");
  save.add_option("name", invocation.job, "The job's name or id (default: every named job)");
  save.add_option("folder", invocation.save.folder, "For one checkpoint");
  save.add_option("--to", invocation.save.to,
                  "Or add to the series in the folder that its trainers give as checkpoint=")
      ->type_name("DIR");
  save.add_flag("--stop-trainers", invocation.save.stop_trainers,
                "Take the job over first, which also finishes a commit that was cut off");
  add_wait(save);
  AddClientFlags(save, invocation.save_client);
  save.callback([&] {
    invocation.result = SaveJobs(invocation.save_client, invocation.job, invocation.save);
  });

  CLI::App& exporter = *job.add_subcommand("export", "Write a job's last step as a model");
  exporter.footer("It saves a checkpoint beside `out` first, and removes that afterwards.");
  exporter.add_option("name", invocation.job, "The job's name or id")->required();
  AddExportFlags(exporter, invocation.exported);
  exporter.add_flag("--optimizer", invocation.exported.optimizer,
                    "Write the masters and a stock optimizer's state, to resume without Farstep");
  add_wait(exporter);
  AddClientFlags(exporter, invocation.export_client);
  exporter.callback([&] {
    invocation.result = ExportJob(invocation.export_client, invocation.job, invocation.save.wait,
                                  invocation.exported);
  });

  CLI::App& confirm = *job.add_subcommand(
      "confirm", "Accept a job with replicas as the servers that answer have it");
  confirm.footer("Steps that it has taken on the others alone are lost.");
  confirm.add_option("name", invocation.job, "The job's name or id")->required();
  AddClientFlags(confirm, invocation.confirm);
  confirm.callback([&] { invocation.result = ConfirmJob(invocation.confirm, invocation.job); });
}

void AddCheckpoint(CLI::App& app, Invocation& invocation) {
  CLI::App& group = *app.add_subcommand("checkpoint", "Read checkpoints, without a server")
                         ->require_subcommand(1);
  const auto add = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *group.add_subcommand(name, help);
    command.add_option("folder", invocation.checkpoint, "A checkpoint, or a series for its newest")
        ->required();
    return command;
  };
  CLI::App& inspect = add("inspect", "Show the step, the tensors and their kinds of state");
  inspect.add_flag("--json", invocation.json, "Print JSON");
  inspect.callback(
      [&] { invocation.result = InspectCheckpoint(invocation.checkpoint, invocation.json); });
  add("verify", "Check every byte").callback([&] {
    invocation.result = VerifyCheckpoint(invocation.checkpoint);
  });

  CLI::App& importer = *group.add_subcommand("import", "Convert a checkpoint of DeepSpeed's");
  importer.prefix_command()->set_help_flag();
  importer.callback([&] {
    invocation.result = ExecPython("importing", "farstep._zero.command", importer.remaining());
  });

  ExportFlags& flags = invocation.exported;
  CLI::App& command =
      add("export", "Write a model, an adapter, or a checkpoint for a stock optimizer");
  command.footer(
      "The folder may also be a checkpoint of the Trainer's or Accelerate's, or Lightning's file.\n"
      "Those, --optimizer, and a base with other names on disk need Farstep's Python package.");
  AddExportFlags(command, flags);
  command.add_flag("--optimizer", flags.optimizer,
                   "Write the framework's own checkpoint, to resume without Farstep");
  command.add_flag("--trained-only", flags.trained_only,
                   "Pass over a framework's files, and read the servers' state alone");
  command.callback([&] { invocation.result = ExportCheckpoint(invocation.checkpoint, flags); });
}

// Of a misspelt command, CLI11 says only that one is required.
std::string Explain(const CLI::App* app, const CLI::Error& error) {
  const CLI::App* group = app;
  while (!group->get_subcommands().empty()) group = group->get_subcommands().front();
  std::vector<std::string> names;
  for (const CLI::App* command : group->get_subcommands({})) names.push_back(command->get_name());
  if (names.empty()) return CLI::FailureMessage::simple(app, error);
  const std::vector<std::string> rest = group->remaining();
  return fmt::format(
      "farstep: {}; the commands are {}\n",
      rest.empty() ? "a command is missing" : "there is no command " + Quoted(rest[0]),
      absl::StrJoin(names, ", "));
}

int Main(int argc, char** argv) {
  CLI::App app("Farstep: a parameter and optimizer-state server", "farstep");
  app.set_version_flag("--version", "farstep " FARSTEP_VERSION);
  app.require_subcommand(1);
  app.failure_message(Explain);
  Invocation invocation;
  AddServe(app, invocation);
  AddStatus(app, invocation);
  AddPlan(app, invocation.result);
  AddDoctor(app, invocation);
  AddBench(app, invocation);
  AddJob(app, invocation);
  AddDrain(app, invocation);
  AddCheckpoint(app, invocation);
  app.add_subcommand("run", "Run an unchanged training script, with its optimizer on Farstep");
  AcceptWrittenNumbers(app);
  // CLI11 would take some of the script's words for its own, such as -- and ++.
  if (argc > 1 && std::string_view(argv[1]) == "run") {
    invocation.result = ExecPython("running a script", "farstep.run", {argv + 2, argv + argc});
  } else {
    CLI11_PARSE(app, argc, argv);
  }
  if (invocation.result.ok()) return 0;
  fmt::print(stderr, "farstep: {}\n", MessageOf(invocation.result));
  return 1;
}

}  // namespace
}  // namespace farstep::cli

int main(int argc, char** argv) { return farstep::cli::Main(argc, argv); }
