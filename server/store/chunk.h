#ifndef FARSTEP_SERVER_STORE_CHUNK_H_
#define FARSTEP_SERVER_STORE_CHUNK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "common/base/byte_spans.h"
#include "common/protocol/layout.h"
#include "common/protocol/state_layout.h"
#include "common/protocol/weight_targets.h"
#include "kernels/delta.h"
#include "server/store/update_step.h"

namespace farstep::server {

// Up to kChunkElements parameters: the arrays of their state, such as masters and moments, and the
// slot, which holds the gradient before an update and the new weights, or their delta, after it. A
// view of memory that the store owns. It must be given only fields that its layout has.
//
// An fp32 sum of 16-bit gradients is twice the slot's size. Its first half lies in the slot and its
// second in an extension, so a chunk can begin to sum in the middle of a step without being moved.
//
// With early weights there is also a spare slot. The new weights are computed into it, and then it
// changes places with the slot, and so keeps the gradient until the state has been written.
//
// On a server with a disk the state may have a page, and change places. Whoever holds it says where
// it is before each call that uses it.
//
// Not thread-safe, except for the const methods among themselves, and where a method says more.
class Chunk {
 public:
  // Which gradient a piece belongs to. A newer one replaces an older one.
  struct GradientVersion {
    uint64_t attempt = 0;
    uint32_t generation = 0;
    auto operator<=>(const GradientVersion&) const = default;
  };

  // All are multiples of the cache line. The extension's is zero for fp32.
  static int64_t StateBytes(const StateLayout& layout, int64_t size);
  static int64_t SlotBytes(const StateLayout& layout, int64_t size, Dtype dtype);
  static int64_t ExtensionBytes(const StateLayout& layout, int64_t size, Dtype dtype);

  // Both are zeroed. `state` is null if it has a page. The layout outlives the chunk. `index` is
  // its place in its tensor.
  Chunk(const StateLayout& layout, int64_t size, Dtype dtype, std::byte* state, std::byte* slot,
        uint32_t index = 0);

  const StateLayout& layout() const { return *layout_; }
  int64_t size() const { return size_; }
  Dtype dtype() const { return dtype_; }

  std::byte* state() const { return state_; }
  // Where its SlotBytes begin.
  std::byte* slot() const { return slots_; }
  // These two move no bytes.
  void PlaceState(std::byte* state) { state_ = state; }
  void PlaceSlot(std::byte* slot);

  bool CanSum() const { return dtype_ == Dtype::kFp32 || extension_ != nullptr; }
  std::byte* extension() const { return reinterpret_cast<std::byte*>(extension_); }
  void Extend(std::byte* extension) { extension_ = reinterpret_cast<float*>(extension); }

  // False if pieces that are not to be summed would come to more than the chunk.
  bool HasRoomFor(const Piece& piece, GradientVersion gradient_version, bool sum) const;
  // Consumes the piece's elements from `reader`. Summing needs CanSum.
  void AddGradient(const Piece& piece, GradientVersion gradient_version, bool sum,
                   PartReader& reader);
  // Whether a gradient of this gradient version would be the first that the chunk has of it.
  bool AwaitsFirst(GradientVersion gradient_version) const {
    return !HoldsGradient() || gradient_version > gradient_version_;
  }
  // For a whole gradient that is the first, and that someone else copies. BeginFill forgets the
  // slot's contents and returns the gradient's place. Without EndFill the chunk holds none.
  std::span<std::byte> BeginFill();
  void EndFill(GradientVersion gradient_version);
  // Absent if the gradient is older than `oldest`, or its pieces do not come to whole chunks.
  std::optional<double> SumOfSquares(GradientVersion oldest) const;

  // A complete gradient as it is held: in the chunk's dtype, or a sum in fp32.
  ByteSpans StoredGradient() const;
  // Consumes another copy's, which is a `sum` or not. A sum needs CanSum.
  void CopyGradient(GradientVersion gradient_version, bool sum, PartReader& reader);

  // If the target fits, the next Update writes the weights there and not in the slot.
  void OfferWeights(std::shared_ptr<WeightTargets> targets, size_t index);

  // Needs a complete gradient. With `code`, it keeps the weights' delta if that is the smaller.
  void Update(const UpdateStep& step, bool code = false,
              kernels::BlockKinds kinds = kernels::BlockKinds::kSmallest);

  // For a step without a gradient. The slot stays as it is.
  void UpdateAverage(double decay);

  // With early weights, these three in turn can take the place of Update.
  // Changes only the spare slot, so it may be repeated, and run beside the const methods.
  void PrepareWeights(const UpdateStep& step, bool code, kernels::BlockKinds kinds);
  // Puts them in the slot. Nothing else may use the state from now until WriteState.
  void PublishWeights();
  // May run beside pulls from the slot, and beside gradients unless KeepsSum.
  void WriteState(const UpdateStep& step);
  // Whether the gradient that WriteState needs lies partly in the extension.
  bool KeepsSum() const { return kept_sum_; }
  // Whether the gradient has as many contributions as that of the last published weights.
  bool SeemsComplete() const { return HoldsGradient() && received_ == last_received_; }

  // Names the masters' present content. Never zero.
  uint64_t content_version() const { return content_version_; }
  // The blocks that take the piece's weights from that content version to this one. Nothing if
  // there are none, or they are no smaller than the weights, or may be of a kind that the caller
  // lacks.
  std::span<const std::byte> DeltaFrom(uint64_t content_version, const Piece& piece,
                                       kernels::BlockKinds kinds) const;

  bool HoldsGradient() const { return content_ == Content::kGradient || content_ == Content::kSum; }
  // If so, reading the weights does not use the masters.
  bool HoldsWeights() const { return content_ == Content::kWeights; }
  // Puts the weights in the slot, if there is one and it holds no gradient. `masters` may be a copy
  // of the chunk's own.
  void CacheWeights(const float* masters = nullptr);

  // Consumes the piece's elements of any field but the gradient. Returns false for weights that
  // were the rounded masters already.
  bool Write(v1::Field field, const Piece& piece, PartReader& reader);
  // Together they are its FIELD_STATE.
  ByteSpans StoredArrays() const;
  // These two take any field but the gradient and FIELD_STATE.
  // The piece's bytes where they lie, or nothing if they have to be computed or gathered.
  std::span<const std::byte> View(v1::Field field, const Piece& piece) const;
  // Computes or gathers them.
  void Read(v1::Field field, const Piece& piece, std::byte* to) const;

 private:
  enum class Content : uint8_t { kNothing, kGradient, kSum, kWeights, kDelta };

  // One pass of the update rule over the chunk.
  struct Pass {
    decltype(&kernels::Update) kernel;
    std::byte* gradient;  // One of the slots, as is `weights`.
    bool sum;
    std::byte* weights;
  };

  // What an update has left in place of the weights.
  struct KeptDelta {
    int64_t bytes = 0;
    kernels::BlockKinds kinds = kernels::BlockKinds::kSmallest;
  };

  std::byte* ArrayAt(int64_t index) const;
  float* Masters() const { return reinterpret_cast<float*>(state_); }
  // Consumes the piece's elements of one array, in fp32.
  void WriteArray(int64_t index, const Piece& piece, PartReader& reader);
  // Calls visit(sum, offset in the chunk, length) for the halves of the sum within a range.
  template <typename Visit>
  void ForEachHalf(std::byte* slot, int64_t offset, int64_t length, Visit visit) const;
  template <typename Visit>
  void ForEachHalf(int64_t offset, int64_t length, Visit visit) const {
    ForEachHalf(slot_, offset, length, visit);
  }
  void BeginSum();
  // False, with nothing done, if there is no target or it has been closed.
  bool UpdateIntoTarget(const UpdateStep& step);
  // Of a range of elements. All before it have been updated.
  void UpdateRange(const UpdateStep& step, const Pass& pass, int64_t offset, int64_t length) const;
  std::optional<KeptDelta> UpdateAndCode(const UpdateStep& step, const Pass& pass, bool code,
                                         kernels::BlockKinds kinds) const;
  // The slot has what UpdateAndCode has left.
  void TakeNewWeights(std::optional<KeptDelta> delta);

  const StateLayout* layout_;
  int64_t first_;  // Its first element's index in the tensor.
  int64_t size_;
  Dtype dtype_;
  Content content_ = Content::kNothing;
  std::byte* state_;
  std::byte* slots_;
  std::byte* slot_;
  std::byte* spare_;  // The same, without early weights.
  float* extension_ = nullptr;
  std::shared_ptr<WeightTargets> targets_;
  size_t target_index_ = 0;
  GradientVersion gradient_version_;
  int64_t received_ = 0;  // Elements of this gradient version, over all contributions.
  double sum_of_squares_ = 0;
  uint64_t content_version_;
  // If the slot holds a delta.
  uint64_t base_version_ = 0;
  KeptDelta delta_;
  // For early weights.
  std::optional<KeptDelta> prepared_delta_;
  bool kept_sum_ = false;
  int64_t last_received_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_STORE_CHUNK_H_
