// farstep._native: farstep/job.h for Python. farstep/_native.pyi gives the signatures. Memory comes
// as addresses, so nothing here depends on PyTorch. The package lets one thread call at a time.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/coordinated_job.h"
#include "client/device/device.h"
#include "client/python/buffers.h"
#include "client/python/calls.h"
#include "client/python/context.h"
#include "client/python/embedded.h"
#include "client/python/layouts.h"
#include "client/python/reader.h"
#include "client/python/writer.h"
#include "common/protocol/unsaved.h"
#include "farstep/job.h"
#include "kernels/cpu/moments.h"
#include "server/host/host.h"

namespace farstep::python {
namespace {

namespace nb = nanobind;

using PyJob = ProcessOwned<client::CoordinatedJob>;
using PyEmbedded = ProcessOwned<Embedded>;

std::string ToString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes ToBytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::list ToBytes(const std::vector<std::string>& strings) {
  nb::list list;
  for (const std::string& bytes : strings) list.append(ToBytes(bytes));
  return list;
}

std::vector<std::string> NamesOf(std::vector<TensorSpec> tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (TensorSpec& tensor : tensors) names.push_back(std::move(tensor.name));
  return names;
}

// Converts a tuple to an aggregate whose first members have the types `Fields`.
template <typename Struct, typename... Fields>
Struct StructOf(nb::handle tuple) {
  return std::apply([](auto... fields) { return Struct{std::move(fields)...}; },
                    nb::cast<std::tuple<Fields...>>(tuple));
}

template <typename Convert>
auto Structs(const nb::list& tuples, Convert convert) {
  std::vector<decltype(convert(nb::handle()))> structs;
  structs.reserve(tuples.size());
  for (const nb::handle tuple : tuples) structs.push_back(convert(tuple));
  return structs;
}

std::vector<Update> Updates(const nb::list& tuples) {
  return Structs(tuples, StructOf<Update, int, int, double>);
}

// A short tuple has Adam's options alone.
GroupOptions GroupOf(nb::handle tuple) {
  if (nb::len(tuple) == 7) {
    return StructOf<GroupOptions, double, double, double, double, double, bool, bool>(tuple);
  }
  return StructOf<GroupOptions, double, double, double, double, double, bool, bool, double, double,
                  bool, double, double>(tuple);
}

// `rule` is for a short tuple, which ends with the dtype.
TensorSpec SpecOf(nb::handle tuple, Rule rule) {
  using Shape = std::vector<int64_t>;
  if (nb::len(tuple) > 3) {
    return StructOf<TensorSpec, std::string, Shape, Dtype, Rule, Moments, bool>(tuple);
  }
  auto spec = StructOf<TensorSpec, std::string, Shape, Dtype>(tuple);
  spec.rule = rule;
  return spec;
}

template <typename Begin>
Transfer Start(const nb::tuple& columns, Begin begin) {
  const std::vector<Buffer> buffers = Buffers(columns);
  return Unlocked([&]() -> absl::StatusOr<Transfer> { return begin(buffers); });
}

// Calls Python from within Unlocked, which raises any exception once the client has returned.
template <typename Strings>
absl::StatusOr<std::string> CallBack(nb::handle function, const Strings& argument) {
  const nb::gil_scoped_acquire lock;
  if (PyErr_Occurred() != nullptr) return absl::CancelledError("interrupted");
  try {
    return ToString(nb::cast<nb::bytes>(function(ToBytes(argument))));
  } catch (nb::python_error& error) {
    error.restore();
    return absl::CancelledError("the ranks could not be reached");
  }
}

void Open(PyJob* self, JobOptions options, const PyEmbedded* embedded, nb::handle broadcast) {
  options.interrupted = Interrupted;
  options.ring_slots = kRingSlotsByLink;
  if (embedded != nullptr) {
    options.servers = {(*embedded)->address()};
    options.connect = [endpoint = (*embedded)->endpoint()](const std::string&) { return endpoint; };
  }
  // Only Open calls it, so the caller's reference is enough.
  options.broadcast = [broadcast](const std::string& mine) { return CallBack(broadcast, mine); };
  new (self) PyJob(Unlocked([&] { return client::CoordinatedJob::Open(std::move(options)); }));
}

void BindValues(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("BF16", Dtype::kBf16)
      .value("FP16", Dtype::kFp16)
      .value("FP32", Dtype::kFp32);
  nb::enum_<Resume>(module, "Resume")
      .value("NO", Resume::kNo)
      .value("YES", Resume::kYes)
      .value("IF_PRESENT", Resume::kIfPresent);
  nb::enum_<Transport>(module, "Transport")
      .value("AUTO", Transport::kAuto)
      .value("GRPC", Transport::kGrpc)
      .value("SHM", Transport::kShm)
      .value("UCX", Transport::kUcx);
  nb::enum_<Deltas>(module, "Deltas")
      .value("AUTO", Deltas::kAuto)
      .value("OFF", Deltas::kOff)
      .value("ON", Deltas::kOn);
  nb::enum_<Gradients>(module, "Gradients")
      .value("EXACT", Gradients::kExact)
      .value("INT8", Gradients::kInt8)
      .value("INT4", Gradients::kInt4);
  nb::class_<LossScale>(module, "LossScale")
      .def_rw("initial", &LossScale::initial)
      .def_rw("dynamic", &LossScale::dynamic)
      .def_rw("window", &LossScale::window)
      .def_rw("hysteresis", &LossScale::hysteresis)
      .def_rw("minimum", &LossScale::minimum)
      .def_rw("factor", &LossScale::factor);
  nb::class_<Credentials>(module, "Credentials")
      .def(nb::init<>())
      .def_rw("token_file", &Credentials::token_file)
      .def_rw("tls_ca", &Credentials::tls_ca)
      .def_rw("tls_cert", &Credentials::tls_cert)
      .def_rw("tls_key", &Credentials::tls_key);
  nb::class_<Checkpoints>(module, "Checkpoints")
      .def("__init__",
           [](Checkpoints* self, const nb::bytes& folder, int64_t every, int64_t keep) {
             new (self) Checkpoints{ToString(folder), every, keep};
           })
      .def_prop_ro("folder", [](const Checkpoints& self) { return ToBytes(self.folder); });
  nb::class_<JobOptions>(module, "JobOptions")
      .def(nb::init<>())
      .def_rw("servers", &JobOptions::servers)
      .def_rw("name", &JobOptions::name)
      .def_rw("resume", &JobOptions::resume)
      .def_rw("checkpoints", &JobOptions::checkpoints)
      .def_rw("credentials", &JobOptions::credentials)
      .def_rw("loss_scale", &JobOptions::loss_scale)
      .def_rw("max_skips", &JobOptions::max_skips)
      .def_rw("timeout", &JobOptions::timeout)
      .def_rw("rank", &JobOptions::rank)
      .def_rw("ranks", &JobOptions::ranks)
      .def_rw("server_host", &JobOptions::server_host)
      .def_rw("pin_memory", &JobOptions::pin_memory)
      .def_rw("transport", &JobOptions::transport)
      .def_rw("deltas", &JobOptions::deltas)
      .def_rw("gradients", &JobOptions::gradients)
      .def_rw("early_weights", &JobOptions::early_weights)
      .def_rw("publish_every", &JobOptions::publish_every)
      .def_rw("replicas", &JobOptions::replicas)
      .def_rw("spares", &JobOptions::spares)
      .def_rw("failover", &JobOptions::failover);
  nb::class_<Progress>(module, "Progress")
      .def(nb::init<>())
      .def_rw("step", &Progress::step)
      .def_rw("tensor_steps", &Progress::tensor_steps)
      .def_rw("loss_scale", &Progress::loss_scale)
      .def_rw("clean_steps", &Progress::clean_steps)
      .def_rw("overflows", &Progress::overflows)
      .def_rw("skips_in_a_row", &Progress::skips_in_a_row)
      .def_rw("loading", &Progress::loading)
      .def_ro("last_grad_norm", &Progress::last_grad_norm)
      .def_ro("last_loss_scale", &Progress::last_loss_scale);
  nb::class_<StepResult>(module, "StepResult")
      .def_ro("skipped", &StepResult::skipped)
      .def_ro("culprit", &StepResult::culprit)
      .def_ro("grad_norm", &StepResult::grad_norm)
      .def_ro("loss_scale", &StepResult::loss_scale)
      .def_ro("updated", &StepResult::updated);
  nb::class_<Traffic>(module, "Traffic")
      .def_ro("pushed", &Traffic::pushed)
      .def_ro("pulled", &Traffic::pulled);
}

void BindTransfers(nb::module_& module, nb::class_<PyJob>& job) {
  nb::class_<Transfer>(module, "Transfer")
      .def("wait", [](const Transfer& self) { Unlocked([&] { return self.Wait(); }); })
      .def("done", &Transfer::Done)
      .def("observe", [](const Transfer& self) {
        Unlocked([&] {
          self.Observe();
          return absl::OkStatus();
        });
      });
  job.def("reserve_gpu",
          [](PyJob& self, int index) { Unlocked([&] { return self->ReserveGpu(index); }); });
  job.def("adopt_edits", [](PyJob& self, const nb::tuple& buffers) {
    return Start(buffers, [&](const auto& weights) { return self->AdoptEdits(weights); });
  });
  job.def("push", [](PyJob& self, bool sum, const nb::tuple& buffers) {
    return Start(buffers, [&](const auto& gradients) { return self->Push(gradients, sum); });
  });
  job.def("pull", [](PyJob& self, bool guard, const nb::tuple& buffers) {
    return Start(buffers, [&](const auto& weights) { return self->Pull(weights, guard); });
  });
  job.def("pull_average", [](PyJob& self, bool guard, const nb::tuple& buffers) {
    return Start(buffers, [&](const auto& weights) { return self->PullAverage(weights, guard); });
  });
  job.def("offer_weights", [](PyJob& self, const nb::tuple& buffers) {
    Unlocked([&, weights = Buffers(buffers)] { return self->OfferWeights(weights); });
  });
  job.def("read", [](PyJob& self, State state, const nb::tuple& buffers) {
    return Start(buffers, [&](const auto& values) { return self->Read(state, values); });
  });
  job.def("write", [](PyJob& self, State state, const nb::tuple& buffers) {
    return Start(buffers, [&](const auto& values) { return self->Write(state, values); });
  });
}

void BindSteps(nb::class_<PyJob>& job) {
  const auto add = [](PyJob& self, const nb::list& tensors, Rule rule) {
    const auto specs = Structs(tensors, [&](nb::handle tuple) { return SpecOf(tuple, rule); });
    return Unlocked([&] { return self->Add(specs); });
  };
  job.def("add", add, nb::arg("tensors"), nb::arg("rule") = Rule::kAdam);
  const auto exchange = [](PyJob& self, const std::string& purpose,
                           const std::vector<uint32_t>& among, const nb::bytes& note,
                           nb::handle decide) {
    const auto rule = [decide](const std::vector<std::string>& notes) {
      return CallBack(decide, notes);
    };
    return ToBytes(Unlocked(
        [&, bytes = ToString(note)] { return self->Exchange(purpose, among, bytes, rule); }));
  };
  job.def("exchange", exchange);
  job.def("set_contributor", [](PyJob& self, const std::vector<int>& tensors, int contributor) {
    Unlocked([&] { return self->SetContributor(tensors, contributor); });
  });
  job.def("drop_gradients", [](PyJob& self, const std::vector<int>& tensors) {
    Unlocked([&] { return self->DropGradients(tensors); });
  });
  static constexpr auto kOptionsOf = [](const nb::list& groups, double clip) {
    return StepOptions{.groups = Structs(groups, GroupOf), .max_grad_norm = clip};
  };
  job.def("expect_commit",
          [](PyJob& self, const nb::list& updates, const nb::list& groups, double clip) {
            self->ExpectCommit(Updates(updates), kOptionsOf(groups, clip));
          });
  job.def("commit", [](PyJob& self, const nb::list& updates, const nb::list& groups, double clip,
                       const nb::bytes& state) {
    const auto tensors = Updates(updates);
    StepOptions options = kOptionsOf(groups, clip);
    options.state = ToString(state);
    return Unlocked([&] { return self->Commit(tensors, options); });
  });
  job.def("restore", [](PyJob& self, const Progress& progress, const nb::bytes& state) {
    Unlocked([&, bytes = ToString(state)] { return self->Restore(progress, bytes); });
  });
  job.def("abort", [](PyJob& self, const std::string& reason) {
    const nb::gil_scoped_release unlock;
    self->Abort(reason);
  });
  job.def("settle", [](PyJob& self) { Unlocked([&] { return self->Settle(); }); });
  job.def("close", [](PyJob& self, bool remove) { Unlocked([&] { return self->Close(remove); }); });
  job.def("progress", [](const PyJob& self) { return self->progress(); });
  job.def("traffic", [](const PyJob& self) { return self->traffic(); });
  job.def("version", [](const PyJob& self) { return self->version(); });
  job.def("settled", [](const PyJob& self) { return self->settled(); });
  job.def("names", [](const PyJob& self) { return NamesOf(self->tensors()); });
  job.def("resumed_states", [](const PyJob& self) { return ToBytes(self->resumed_states()); });
}

void BindLeaderTasks(nb::class_<PyJob>& job) {
  job.def("save", [](PyJob& self, const nb::bytes& folder, const nb::bytes& state) {
    return Unlocked([&, path = ToString(folder), bytes = ToString(state)] {
      return absl::StatusOr<Transfer>(self->Save(path, bytes));
    });
  });
  job.def("inspect", [](PyJob& self, const nb::bytes& folder) {
    const Saved saved = Unlocked([&, path = ToString(folder)] { return self->Inspect(path); });
    return nb::make_tuple(NamesOf(saved.tensors), ToBytes(saved.states.states),
                          ToBytes(saved.states.saver_state));
  });
  job.def(
      "load", [](PyJob& self, const nb::bytes& folder, const std::vector<std::string>& optional) {
        const Loaded loaded =
            Unlocked([&, path = ToString(folder)] { return self->LoadPartial(path, optional); });
        return nb::make_tuple(ToBytes(loaded.states), ToBytes(loaded.saver_state));
      });
  job.def("move", [](PyJob& self, const std::vector<std::string>& servers) {
    return Unlocked([&] { return self->Move(servers); });
  });
  job.def("publish", [](PyJob& self) { Unlocked([&] { return self->Publish(); }); });
  job.def("servers", [](const PyJob& self) { return self->servers(); });
  job.def("restored_from", [](const PyJob& self) { return ToBytes(self->restored_from()); });
}

}  // namespace
}  // namespace farstep::python

// NOLINTNEXTLINE: the macro declares names and takes the module by value.
NB_MODULE(_native, module) {
  namespace nb = nanobind;
  namespace python = farstep::python;
  // A job is left alive on purpose in a forked child, and by a daemon thread at exit.
  nb::set_leak_warnings(false);
  module.attr("CHUNK") = farstep::kChunkElements;
  module.attr("INT8_BLOCK") = farstep::kernels::kInt8Block;
  module.attr("UNSAVED_PREFIX") = farstep::kUnsavedPrefix;
  module.attr("CUDA") = farstep::client::BuiltWithCuda();
  module.def("available_memory", [] { return farstep::server::AvailableMemory(); });
  module.def("check_interrupt", [] {
    python::ListenForInterrupts();
    if (python::Interrupted()) throw nb::python_error();
  });
  python::BindValues(module);
  python::BindLayouts(module);
  python::BindReader(module);
  python::BindWriter(module);
  python::BindContext(module);

  nb::class_<python::PyEmbedded>(module, "Embedded")
      .def("__init__",
           [](python::PyEmbedded* self, bool listen, const nb::bytes& spill_dir, int64_t memory) {
             const std::string folder(spill_dir.c_str(), spill_dir.size());
             new (self) python::PyEmbedded(
                 python::Unlocked([&] { return python::Embedded::Start(listen, folder, memory); }));
           })
      .def("in_use", [](const python::PyEmbedded& self) { return self->InUse(); });

  nb::class_<python::PyJob> job(module, "Job");
  job.def("__init__", python::Open, nb::arg("options"), nb::arg("embedded").none(),
          nb::arg("broadcast"));
  python::BindTransfers(module, job);
  python::BindSteps(job);
  python::BindLeaderTasks(job);
}
