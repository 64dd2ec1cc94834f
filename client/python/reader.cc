#include "client/python/reader.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "client/python/buffers.h"
#include "client/python/calls.h"
#include "common/base/status.h"
#include "farstep/reader.h"

namespace farstep::python {
namespace {

namespace nb = nanobind;

// Python names a snapshot by a number, so that none can outlive its reader.
struct Reading {
  absl::StatusOr<Reader*> Open() const {
    if (!reader) return OutOfOrder("the reader is closed");
    return reader.get();
  }
  absl::StatusOr<Snapshot*> Find(int64_t number) const {
    const auto found = snapshots.find(number);
    if (found == snapshots.end()) return OutOfOrder("the snapshot is closed");
    return found->second.get();
  }

  std::unique_ptr<Reader> reader;
  std::map<int64_t, std::unique_ptr<Snapshot>> snapshots;
  int64_t last_number = 0;
};
using PyReader = ProcessOwned<Reading>;

void OpenReader(PyReader* self, ReaderOptions options) {
  options.interrupted = Interrupted;
  auto reading = std::make_unique<Reading>();
  reading->reader = Unlocked([&] { return Reader::Open(std::move(options)); });
  new (self) PyReader(std::move(reading));
}

nb::tuple LeaseNewest(PyReader& self) {
  const Snapshot* snapshot = Unlocked([&]() -> absl::StatusOr<Snapshot*> {
    FARSTEP_ASSIGN_OR_RETURN(Reader * reader, self->Open());
    FARSTEP_ASSIGN_OR_RETURN(std::unique_ptr<Snapshot> leased, reader->Lease());
    return (self->snapshots[++self->last_number] = std::move(leased)).get();
  });
  nb::list tensors;
  for (const TensorSpec& spec : snapshot->tensors()) {
    tensors.append(nb::make_tuple(spec.name, spec.shape, spec.dtype, spec.average));
  }
  return nb::make_tuple(self->last_number, snapshot->step(), snapshot->id(), tensors);
}

void ReadSnapshot(PyReader& self, int64_t number, bool average, bool deltas,
                  const nb::tuple& columns) {
  Unlocked([&, buffers = Buffers(columns)]() -> absl::Status {
    FARSTEP_ASSIGN_OR_RETURN(Snapshot * snapshot, self->Find(number));
    return deltas ? snapshot->Update(buffers, average) : snapshot->Read(buffers, average);
  });
}

}  // namespace

void BindReader(nb::module_& module) {
  nb::class_<ReaderOptions>(module, "ReaderOptions")
      .def(nb::init<>())
      .def_rw("servers", &ReaderOptions::servers)
      .def_rw("job", &ReaderOptions::job)
      .def_rw("label", &ReaderOptions::label)
      .def_rw("credentials", &ReaderOptions::credentials)
      .def_rw("transport", &ReaderOptions::transport)
      .def_rw("timeout", &ReaderOptions::timeout)
      .def_rw("pin_memory", &ReaderOptions::pin_memory);
  nb::class_<PyReader>(module, "Reader")
      .def("__init__", OpenReader)
      .def("wait",
           [](PyReader& self, int64_t after, double seconds) {
             return Unlocked([&]() -> absl::StatusOr<int64_t> {
               FARSTEP_ASSIGN_OR_RETURN(Reader * reader, self->Open());
               return reader->Wait(after, seconds);
             });
           })
      .def("lease", LeaseNewest)
      .def("read", ReadSnapshot)
      .def("release",
           [](PyReader& self, int64_t number) {
             const nb::gil_scoped_release unlock;
             self->snapshots.erase(number);
           })
      .def("reserve_gpu",
           [](PyReader& self, int index) {
             Unlocked([&]() -> absl::Status {
               FARSTEP_ASSIGN_OR_RETURN(Reader * reader, self->Open());
               return reader->ReserveGpu(index);
             });
           })
      .def("pulled",
           [](const PyReader& self) {
             ThrowIfFailed(self->Open().status());
             return self->reader->pulled();
           })
      .def("close", [](PyReader& self) {
        const nb::gil_scoped_release unlock;
        self->snapshots.clear();
        self->reader.reset();
      });
}

}  // namespace farstep::python
