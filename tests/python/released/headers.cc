// What include/ offered in the release. It compiles and exits with 0 for as long as that holds.

#include <concepts>
#include <cstddef>
#include <cstdio>
#include <type_traits>

#include "farstep/credentials.h"
#include "farstep/dtype.h"
#include "farstep/job.h"
#include "farstep/types.h"

namespace farstep {
namespace {

using absl::Status;
using absl::StatusOr;
using std::optional;
using std::span;
using std::string;
using std::vector;

template <class... Enum>
constexpr bool CountFrom(int number, Enum... values) {
  return ((static_cast<int>(values) == number++) && ...);
}

static_assert(CountFrom(1, Dtype::kBf16, Dtype::kFp16, Dtype::kFp32));
static_assert(CountFrom(0, Transport::kAuto, Transport::kGrpc, Transport::kShm, Transport::kUcx));
static_assert(CountFrom(0, Deltas::kAuto, Deltas::kOff, Deltas::kOn));
static_assert(CountFrom(0, Resume::kNo, Resume::kYes, Resume::kIfPresent));
static_assert(CountFrom(0, State::kMaster, State::kExpAvg, State::kExpAvgSq));
static_assert(SizeOf(Dtype::kFp32) == 4 && NameOf(Dtype::kFp16) == "fp16");
static_assert(kChunkElements == 262144);

static_assert(std::same_as<decltype(Region().size()), int64_t>);
static_assert(std::equality_comparable<Gpu>);
static_assert(std::copyable<Transfer>);
static_assert(std::constructible_from<Transfer, std::shared_ptr<client::Batch>>);
static_assert(std::same_as<decltype(std::declval<const Transfer>().Wait()), Status>);
static_assert(std::same_as<decltype(std::declval<const Transfer>().Done()), bool>);
static_assert(std::same_as<decltype(Job::Open(JobOptions())), StatusOr<std::unique_ptr<Job>>>);
static_assert(std::has_virtual_destructor_v<Job>);

// `override` holds each method to its exact signature.
struct ReleasedJob : Job {
  StatusOr<vector<int>> Add(const vector<TensorSpec>&) override;
  Status ReserveGpu(int) override;
  StatusOr<StepResult> Step(span<const Parameter>, const StepOptions&) override;
  Transfer AdoptEdits(span<const Buffer>) override;
  Transfer Push(span<const Buffer>, bool) override;
  Status DropGradients(span<const int>) override;
  StatusOr<StepResult> Commit(span<const Update>, const StepOptions&) override;
  Transfer Pull(span<const Buffer>, bool) override;
  Transfer Read(State, span<const Buffer>) override;
  Transfer Write(State, span<const Buffer>) override;
  Status Restore(const Progress&, const string&) override;
  Transfer Save(const string&, const string&) override;
  StatusOr<vector<TensorSpec>> ListSaved(const string&) override;
  StatusOr<Loaded> Load(const string&) override;
  StatusOr<int64_t> Move(const vector<string>&) override;
  void Abort(const string&) override;
  Status Settle() override;
  bool settled() const override;
  Status Close(bool) override;
  Progress progress() const override;
  uint64_t version() const override;
  double loss_scale() const override;
  Traffic traffic() const override;
  vector<string> servers() const override;
  vector<TensorSpec> tensors() const override;
  const vector<string>& resumed_states() const override;
  const string& restored_from() const override;
};
// A program may subclass Job, as a mock, so no method may be added that it has to implement.
static_assert(!std::is_abstract_v<ReleasedJob>);
// An overload would be hidden by the subclass's method, and make this ambiguous.
static_assert(std::same_as<decltype(&Job::Load), StatusOr<Loaded> (Job::*)(const string&)>);

int failures = 0;

void Expect(bool holds, const char* what, const char* name) {
  if (!holds) std::printf("%s has changed its %s\n", name, what);
  failures += !holds;
}

// Initializers list fields in order, so each must follow the last, and new ones go at the end.
template <class Struct>
class Fields {
  static_assert(std::is_aggregate_v<Struct>);

 public:
  template <class Type>
  Fields& Next(Type Struct::*member, const char* name, const Type& initial = {}) {
    const Type& field = value_.*member;
    const size_t offset = (end_ + alignof(Type) - 1) / alignof(Type) * alignof(Type);
    const auto* start = reinterpret_cast<const char*>(&value_);
    Expect(reinterpret_cast<const char*>(&field) == start + offset, "place", name);
    end_ = reinterpret_cast<const char*>(&field + 1) - start;
    if constexpr (std::is_scalar_v<Type>) {
      Expect(field == initial, "default", name);
    } else if constexpr (requires { field.size(); }) {
      Expect(field.size() == initial.size(), "default", name);
    } else if constexpr (requires { !field; }) {
      Expect(!field, "default", name);
    }
    return *this;
  }

 private:
  Struct value_{};
  size_t end_ = 0;
};

// The default, if it is not zero or empty, comes last.
#define FIELD(type, member, ...) Next<type>(&member, #member __VA_OPT__(, ) __VA_ARGS__)

void CheckTypes() {
  Fields<Credentials>()
      .FIELD(string, Credentials::token_file)
      .FIELD(string, Credentials::tls_ca)
      .FIELD(string, Credentials::tls_cert)
      .FIELD(string, Credentials::tls_key);
  Fields<TensorSpec>()
      .FIELD(string, TensorSpec::name)
      .FIELD(vector<int64_t>, TensorSpec::shape)
      .FIELD(Dtype, TensorSpec::dtype, Dtype::kBf16);
  Fields<Region>()
      .FIELD(int64_t, Region::offset)
      .FIELD(int64_t, Region::run)
      .FIELD(int64_t, Region::stride)
      .FIELD(int64_t, Region::count, 1);
  Fields<AdamOptions>()
      .FIELD(double, AdamOptions::lr, 1e-3)
      .FIELD(double, AdamOptions::beta1, 0.9)
      .FIELD(double, AdamOptions::beta2, 0.999)
      .FIELD(double, AdamOptions::eps, 1e-8)
      .FIELD(double, AdamOptions::weight_decay, 1e-2)
      .FIELD(bool, AdamOptions::decoupled, true)
      .FIELD(bool, AdamOptions::maximize);
  Fields<LossScale>()
      .FIELD(double, LossScale::initial, 1)
      .FIELD(bool, LossScale::dynamic)
      .FIELD(int64_t, LossScale::window, 2000)
      .FIELD(int64_t, LossScale::hysteresis, 1)
      .FIELD(double, LossScale::minimum, 1)
      .FIELD(double, LossScale::factor, 2);
  Fields<Progress>()
      .FIELD(int64_t, Progress::step)
      .FIELD(vector<int64_t>, Progress::tensor_steps)
      .FIELD(double, Progress::loss_scale, 1)
      .FIELD(int64_t, Progress::clean_steps)
      .FIELD(int64_t, Progress::overflows)
      .FIELD(int64_t, Progress::skips_in_a_row)
      .FIELD(bool, Progress::loading);
}

void CheckJob() {
  using Broadcast = std::function<StatusOr<string>(const string&)>;
  using Connect = std::function<std::shared_ptr<Endpoint>(const string&)>;
  using OpenGpu = std::function<StatusOr<std::unique_ptr<client::Device>>(int)>;
  Fields<Checkpoints>()
      .FIELD(string, Checkpoints::folder)
      .FIELD(int64_t, Checkpoints::every)
      .FIELD(int64_t, Checkpoints::keep, 2);
  Fields<JobOptions>()
      .FIELD(vector<string>, JobOptions::servers)
      .FIELD(string, JobOptions::name)
      .FIELD(string, JobOptions::label)
      .FIELD(Resume, JobOptions::resume, Resume::kNo)
      .FIELD(Checkpoints, JobOptions::checkpoints)
      .FIELD(Credentials, JobOptions::credentials)
      .FIELD(LossScale, JobOptions::loss_scale)
      .FIELD(int64_t, JobOptions::max_skips, 100)
      .FIELD(double, JobOptions::timeout, 300)
      .FIELD(int, JobOptions::rank)
      .FIELD(int, JobOptions::ranks, 1)
      .FIELD(Broadcast, JobOptions::broadcast)
      .FIELD(std::function<bool()>, JobOptions::interrupted)
      .FIELD(Connect, JobOptions::connect)
      .FIELD(string, JobOptions::server_host)
      .FIELD(bool, JobOptions::pin_memory, true)
      .FIELD(int, JobOptions::ring_slots, 8)
      .FIELD(OpenGpu, JobOptions::open_gpu)
      .FIELD(Transport, JobOptions::transport, Transport::kAuto)
      .FIELD(Deltas, JobOptions::deltas, Deltas::kAuto);
  Fields<Gpu>().FIELD(int, Gpu::index).FIELD(void*, Gpu::stream);
  Fields<Buffer>()
      .FIELD(int, Buffer::tensor)
      .FIELD(void*, Buffer::data)
      .FIELD(optional<Region>, Buffer::region)
      .FIELD(optional<Gpu>, Buffer::gpu);
  Fields<Update>()
      .FIELD(int, Update::tensor)
      .FIELD(int, Update::group)
      .FIELD(double, Update::scale, 1);
  Fields<Parameter>()
      .FIELD(int, Parameter::tensor)
      .FIELD(int, Parameter::group)
      .FIELD(void*, Parameter::weight)
      .FIELD(const void*, Parameter::gradient)
      .FIELD(optional<Gpu>, Parameter::gpu);
  Fields<StepOptions>()
      .FIELD(vector<AdamOptions>, StepOptions::groups, vector<AdamOptions>(1))
      .FIELD(double, StepOptions::max_grad_norm)
      .FIELD(string, StepOptions::state);
  Fields<StepResult>()
      .FIELD(bool, StepResult::skipped)
      .FIELD(int, StepResult::culprit)
      .FIELD(double, StepResult::grad_norm)
      .FIELD(double, StepResult::loss_scale, 1)
      .FIELD(vector<int>, StepResult::updated);
  Fields<Traffic>().FIELD(int64_t, Traffic::pushed).FIELD(int64_t, Traffic::pulled);
  Fields<Loaded>().FIELD(vector<string>, Loaded::states).FIELD(string, Loaded::saver_state);
}

}  // namespace
}  // namespace farstep

int main() {
  farstep::CheckTypes();
  farstep::CheckJob();
  return farstep::failures;
}
