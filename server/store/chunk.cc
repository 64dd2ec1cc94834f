#include "server/store/chunk.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "common/base/random.h"
#include "kernels/cpu/delta.h"
#include "kernels/cpu/kernels.h"
#include "server/store/delta_of_piece.h"

namespace farstep::server {
namespace {

constexpr int64_t WholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// The distance from the start of a chunk's state to that of one of its arrays.
int64_t OffsetOf(const StateLayout& layout, int64_t size, int64_t index) {
  int64_t offset = 0;
  for (const StateArray& array : layout.arrays().first(index))
    offset += WholeLines(array.Bytes(size));
  return offset;
}

// The number of an fp32 sum's elements that lie in the slot. The rest are updated apart from those,
// so they must not begin within a block of moments.
int64_t InSlot(const StateLayout& layout, int64_t size, Dtype dtype) {
  if (dtype == Dtype::kFp32) return size;
  const int64_t block = kernels::MomentAlignment(layout.format());
  return size / 2 / block * block;
}

void CopyState(PartReader& reader, int64_t bytes, std::byte* to) {
  reader.Take(bytes, [&](std::span<const std::byte> part) {
    if (std::ssize(part) >= kernels::kLeastStreamBytes) {
      kernels::StreamCopy(part.data(), std::ssize(part), to);
    } else {
      std::memcpy(to, part.data(), part.size());
    }
    to += part.size();
  });
}

// From a random start, so that a content version of another server's, before a move, is not
// mistaken.
uint64_t NewContentVersion() {
  static std::atomic<uint64_t> last = RandomId() / 2;
  return ++last;
}

// The next `bytes` of a payload, in one aligned place.
std::unique_ptr<std::byte[]> Gather(PartReader& reader, int64_t bytes) {
  auto gathered = std::make_unique_for_overwrite<std::byte[]>(bytes);
  reader.CopyTo(gathered.get(), bytes);
  return gathered;
}

bool AreRounded(const std::byte* weights, Dtype dtype, int64_t size, const float* masters) {
  constexpr int64_t kStrip = 1024;
  alignas(64) std::array<std::byte, 4 * kStrip> rounded;
  const int64_t width = SizeOf(dtype);
  for (int64_t at = 0; at < size; at += kStrip) {
    const int64_t length = std::min(kStrip, size - at);
    kernels::Narrow(masters + at, length, dtype, rounded.data());
    if (std::memcmp(rounded.data(), weights + at * width, length * width) != 0) return false;
  }
  return true;
}

}  // namespace

int64_t Chunk::StateBytes(const StateLayout& layout, int64_t size) {
  return OffsetOf(layout, size, std::ssize(layout.arrays()));
}

int64_t Chunk::SlotBytes(const StateLayout& layout, int64_t size, Dtype dtype) {
  return layout.slots() * WholeLines(layout.SlotBytes(size, dtype) / layout.slots());
}

int64_t Chunk::ExtensionBytes(const StateLayout& layout, int64_t size, Dtype dtype) {
  return WholeLines(4 * (size - InSlot(layout, size, dtype)));
}

Chunk::Chunk(const StateLayout& layout, int64_t size, Dtype dtype, std::byte* state,
             std::byte* slot, uint32_t index)
    : layout_(&layout),
      first_(index * kChunkElements),
      size_(size),
      dtype_(dtype),
      state_(state),
      slots_(slot),
      slot_(slot),
      spare_(layout.early_weights() ? slot + SlotBytes(layout, size, dtype) / 2 : slot),
      content_version_(NewContentVersion()),
      last_received_(size) {}

void Chunk::PlaceSlot(std::byte* slot) {
  slot_ = slot + (slot_ - slots_);
  spare_ = slot + (spare_ - slots_);
  slots_ = slot;
}

std::byte* Chunk::ArrayAt(int64_t index) const { return state_ + OffsetOf(*layout_, size_, index); }

template <typename Visit>
void Chunk::ForEachHalf(std::byte* slot, int64_t offset, int64_t length, Visit visit) const {
  const int64_t half = InSlot(*layout_, size_, dtype_);
  const int64_t end = offset + length;
  if (offset < half) {
    visit(reinterpret_cast<float*>(slot) + offset, offset, std::min(end, half) - offset);
  }
  if (const int64_t from = std::max(offset, half); from < end) {
    visit(extension_ + (from - half), from, end - from);
  }
}

bool Chunk::HasRoomFor(const Piece& piece, GradientVersion gradient_version, bool sum) const {
  return sum || content_ != Content::kGradient || gradient_version != gradient_version_ ||
         received_ + piece.size <= size_;
}

void Chunk::BeginSum() {
  if (content_ == Content::kNothing) {
    ForEachHalf(0, size_, [](float* sum, int64_t, int64_t length) { std::fill_n(sum, length, 0); });
  } else if (dtype_ != Dtype::kFp32) {
    const auto narrow = std::make_unique_for_overwrite<std::byte[]>(2 * size_);
    std::memcpy(narrow.get(), slot_, 2 * size_);
    ForEachHalf(0, size_, [&](float* sum, int64_t at, int64_t length) {
      kernels::Widen(&narrow[2 * at], dtype_, length, sum);
    });
  }
  content_ = Content::kSum;
}

void Chunk::AddGradient(const Piece& piece, GradientVersion gradient_version, bool sum,
                        PartReader& reader) {
  const int64_t width = SizeOf(dtype_);
  if (HoldsGradient() && gradient_version < gradient_version_) {
    reader.Skip(piece.size * width);
    return;
  }
  if (AwaitsFirst(gradient_version)) {
    content_ = Content::kNothing;
    gradient_version_ = gradient_version;
    received_ = 0;
  }
  if (sum && content_ != Content::kSum) BeginSum();

  // A whole gradient in one place, as an embedded server gets it, need not pass through the cache.
  const int64_t bytes = size_ * width;
  if (content_ == Content::kNothing && piece.size == size_ && bytes >= kernels::kLeastStreamBytes) {
    const std::byte* whole = reader.Peek(bytes);
    if (whole != nullptr && reinterpret_cast<uintptr_t>(whole) % width == 0) {
      sum_of_squares_ = kernels::StreamCopyAndSumSquares(whole, dtype_, size_, slot_);
      reader.Skip(bytes);
      content_ = Content::kGradient;
      received_ = size_;
      return;
    }
  }

  if (content_ == Content::kSum) {
    const auto values = Gather(reader, piece.size * width);
    piece.ForEachRun([&](int64_t offset, int64_t done, int64_t run) {
      ForEachHalf(offset, run, [&](float* total, int64_t at, int64_t length) {
        kernels::Accumulate(&values[(done + at - offset) * width], dtype_, length, total);
      });
    });
  } else {
    // A sum may begin before the other pieces come, and must find zeros in their place.
    if (content_ == Content::kNothing && piece.size < size_) std::memset(slot_, 0, size_ * width);
    content_ = Content::kGradient;
    piece.ForEachRun([&](int64_t offset, int64_t, int64_t run) {
      reader.CopyTo(slot_ + offset * width, run * width);
    });
  }

  received_ += piece.size;
  if (received_ % size_ != 0) return;
  // Now, while the chunk is in cache.
  if (content_ == Content::kGradient) {
    sum_of_squares_ = kernels::SumOfSquares(slot_, dtype_, size_);
    return;
  }
  sum_of_squares_ = 0;
  ForEachHalf(0, size_, [&](const float* total, int64_t, int64_t length) {
    sum_of_squares_ += kernels::SumOfSquares(total, Dtype::kFp32, length);
  });
}

std::span<std::byte> Chunk::BeginFill() {
  content_ = Content::kNothing;
  return {slot_, static_cast<size_t>(size_ * SizeOf(dtype_))};
}

void Chunk::EndFill(GradientVersion gradient_version) {
  content_ = Content::kGradient;
  gradient_version_ = gradient_version;
  received_ = size_;
  sum_of_squares_ = kernels::SumOfSquares(slot_, dtype_, size_);
}

std::optional<double> Chunk::SumOfSquares(GradientVersion oldest) const {
  if (!HoldsGradient() || gradient_version_ < oldest || received_ % size_ != 0) return std::nullopt;
  return sum_of_squares_;
}

ByteSpans Chunk::StoredGradient() const {
  if (content_ != Content::kSum) return {{slot_, static_cast<size_t>(size_ * SizeOf(dtype_))}};
  ByteSpans halves;
  ForEachHalf(0, size_, [&](const float* sum, int64_t, int64_t length) {
    halves.push_back(std::as_bytes(std::span(sum, length)));
  });
  return halves;
}

void Chunk::CopyGradient(GradientVersion gradient_version, bool sum, PartReader& reader) {
  if (sum) {
    ForEachHalf(0, size_,
                [&](float* half, int64_t, int64_t length) { reader.CopyTo(half, 4 * length); });
  } else {
    reader.CopyTo(slot_, size_ * SizeOf(dtype_));
  }
  content_ = sum ? Content::kSum : Content::kGradient;
  gradient_version_ = gradient_version;
  received_ = size_;
}

void Chunk::UpdateRange(const UpdateStep& step, const Pass& pass, int64_t offset,
                        int64_t length) const {
  const kernels::RuleStep options = step.ForKernel(*layout_);
  const auto update = [&](const void* gradient, Dtype gradient_dtype, int64_t at, int64_t size) {
    kernels::RuleSpans spans{.first = first_ + at,
                             .size = size,
                             .gradient = gradient,
                             .gradient_dtype = gradient_dtype,
                             .master = Masters() + at,
                             .format = layout_->format(),
                             .weight = pass.weights ? pass.weights + at * SizeOf(dtype_) : nullptr,
                             .weight_dtype = dtype_};
    int64_t next = 1;
    if (layout_->average()) spans.average = reinterpret_cast<float*>(ArrayAt(next++)) + at;
    for (int i = 0; i < kernels::MomentCount(options.rule); ++i) {
      spans.moments[i] = ArrayAt(next++) + kernels::MomentBytes(spans.format, at);
    }
    pass.kernel(options, spans);
  };
  if (!pass.sum) return update(pass.gradient + offset * SizeOf(dtype_), dtype_, offset, length);
  // In one slot, the weights land on sums that are spent by then.
  ForEachHalf(pass.gradient, offset, length, [&](const float* sum, int64_t at, int64_t size) {
    update(sum, Dtype::kFp32, at, size);
  });
}

std::optional<Chunk::KeptDelta> Chunk::UpdateAndCode(const UpdateStep& step, const Pass& pass,
                                                     bool code, kernels::BlockKinds kinds) const {
  if (!code || dtype_ == Dtype::kFp32) {
    UpdateRange(step, pass, 0, size_);
    return std::nullopt;
  }
  // A strip's old and new weights are still in the cache when they are compared.
  constexpr int64_t kStrip = 4 * kernels::kDeltaBlock;
  alignas(64) std::array<uint16_t, kStrip> before;
  thread_local std::vector<std::byte> delta(kernels::MostDeltaBytes(kChunkElements));
  const auto* after = reinterpret_cast<uint16_t*>(pass.weights);
  int64_t bytes = 0;
  for (int64_t at = 0; at < size_; at += kStrip) {
    const int64_t length = std::min(kStrip, size_ - at);
    const float* masters = Masters() + at;
    kernels::Narrow(masters, length, dtype_, before.data());
    UpdateRange(step, pass, at, length);
    bytes += kernels::EncodeDelta(before.data(), after + at, length, &delta[bytes], kinds,
                                  at + 2 * kStrip <= size_ ? masters + kStrip : nullptr);
  }
  if (bytes >= 2 * size_) return std::nullopt;
  std::memcpy(pass.weights, delta.data(), bytes);
  return KeptDelta{bytes, kinds};
}

void Chunk::TakeNewWeights(std::optional<KeptDelta> delta) {
  base_version_ = std::exchange(content_version_, NewContentVersion());
  content_ = delta ? Content::kDelta : Content::kWeights;
  delta_ = delta.value_or(KeptDelta());
}

void Chunk::Update(const UpdateStep& step, bool code, kernels::BlockKinds kinds) {
  if (UpdateIntoTarget(step)) return;
  TakeNewWeights(
      UpdateAndCode(step, {kernels::Update, slot_, content_ == Content::kSum, slot_}, code, kinds));
}

void Chunk::UpdateAverage(double decay) {
  kernels::UpdateAverage(decay, Masters(), size_,
                         reinterpret_cast<float*>(ArrayAt(layout_->IndexOf(v1::FIELD_AVERAGE))));
}

void Chunk::PrepareWeights(const UpdateStep& step, bool code, kernels::BlockKinds kinds) {
  prepared_delta_ = UpdateAndCode(
      step, {kernels::PreviewUpdate, slot_, content_ == Content::kSum, spare_}, code, kinds);
}

void Chunk::PublishWeights() {
  std::swap(slot_, spare_);
  // An fp32 tensor's sum is like any gradient of its.
  kept_sum_ = content_ == Content::kSum && dtype_ != Dtype::kFp32;
  last_received_ = received_;
  TakeNewWeights(prepared_delta_);
}

void Chunk::WriteState(const UpdateStep& step) {
  UpdateRange(step, {kernels::Update, spare_, kept_sum_, nullptr}, 0, size_);
}

void Chunk::OfferWeights(std::shared_ptr<WeightTargets> targets, size_t index) {
  const std::span<std::byte> weights = targets->targets()[index].weights;
  const int64_t width = SizeOf(dtype_);
  if (!HoldsGradient() || layout_->early_weights() || std::ssize(weights) != size_ * width ||
      reinterpret_cast<uintptr_t>(weights.data()) % width != 0) {
    return;
  }
  targets->Accept();
  targets_ = std::move(targets);
  target_index_ = index;
}

bool Chunk::UpdateIntoTarget(const UpdateStep& step) {
  const std::shared_ptr<WeightTargets> targets = std::exchange(targets_, nullptr);
  return targets != nullptr && targets->Fill(target_index_, [&](std::byte* weights) {
    // A strip's weights are still in the cache for their checksum.
    constexpr int64_t kStrip = 16384;
    const int64_t width = SizeOf(dtype_);
    const Pass pass{kernels::Update, slot_, content_ == Content::kSum, weights};
    uint64_t checksum = 0;
    for (int64_t at = 0; at < size_; at += kStrip) {
      const int64_t length = std::min(kStrip, size_ - at);
      UpdateRange(step, pass, at, length);
      checksum += kernels::Checksum(weights + at * width, length * width, at * width);
    }
    TakeNewWeights(std::nullopt);
    content_ = Content::kNothing;  // The slot still has the spent gradient.
    return checksum;
  });
}

std::span<const std::byte> Chunk::DeltaFrom(uint64_t content_version, const Piece& piece,
                                            kernels::BlockKinds kinds) const {
  if (content_ != Content::kDelta || content_version != base_version_) return {};
  if (kinds == kernels::BlockKinds::kBitmapOnly && delta_.kinds != kinds) return {};
  return DeltaOfPiece(kernels::Delta(slot_, delta_.bytes), piece);
}

void Chunk::CacheWeights(const float* masters) {
  if (HoldsGradient() || !layout_->trained()) return;
  kernels::Narrow(masters != nullptr ? masters : Masters(), size_, dtype_, slot_);
  content_ = Content::kWeights;
}

void Chunk::WriteArray(int64_t index, const Piece& piece, PartReader& reader) {
  const auto [field, format, sign] = layout_->arrays()[index];
  std::byte* const stored = ArrayAt(index);
  if (format == kernels::MomentFormat::kFp32) {
    piece.ForEachRun([&](int64_t offset, int64_t, int64_t run) {
      CopyState(reader, 4 * run, stored + 4 * offset);
    });
    return;
  }
  // Each block is rounded once, however many runs lie in it. Those between them keep their values.
  const int64_t block = kernels::MomentAlignment(format);
  const int64_t begin = piece.offset() / block * block;
  int64_t end = 0;
  piece.ForEachRun([&](int64_t offset, int64_t, int64_t run) { end = offset + run; });
  std::vector<float> values(std::min((end + block - 1) / block * block, size_) - begin);
  kernels::DecodeMoments(stored, format, sign, begin, std::ssize(values), values.data());
  piece.ForEachRun([&](int64_t offset, int64_t, int64_t run) {
    reader.CopyTo(reinterpret_cast<std::byte*>(&values[offset - begin]), 4 * run);
  });
  kernels::EncodeMoments(values.data(), std::ssize(values), format, sign,
                         stored + kernels::MomentBytes(format, begin));
}

bool Chunk::Write(v1::Field field, const Piece& piece, PartReader& reader) {
  if (!HoldsGradient()) content_ = Content::kNothing;
  content_version_ = NewContentVersion();
  if (field == v1::FIELD_STATE) {
    const std::byte* masters = reader.Peek(size_ * SizeOf(kStateDtype));
    for (int64_t i = 0; i < std::ssize(layout_->arrays()); ++i) {
      CopyState(reader, layout_->arrays()[i].Bytes(size_), ArrayAt(i));
    }
    // A pull follows a load, and the payload is in the cache, which the copy of it has bypassed.
    if (masters != nullptr && reinterpret_cast<uintptr_t>(masters) % alignof(float) == 0) {
      CacheWeights(reinterpret_cast<const float*>(masters));
    }
    return true;
  }
  if (field != v1::FIELD_WEIGHT) {
    WriteArray(layout_->IndexOf(field), piece, reader);
    return true;
  }
  const auto weights = Gather(reader, piece.size * SizeOf(dtype_));
  bool changed = false;
  piece.ForEachRun([&](int64_t offset, int64_t done, int64_t run) {
    const std::byte* from = &weights[done * SizeOf(dtype_)];
    float* masters = Masters() + offset;
    changed = changed || !AreRounded(from, dtype_, run, masters);
    if (changed) kernels::AdoptEdits(from, dtype_, run, masters);
  });
  return changed;
}

ByteSpans Chunk::StoredArrays() const {
  ByteSpans arrays;
  for (int64_t i = 0; i < std::ssize(layout_->arrays()); ++i) {
    arrays.emplace_back(ArrayAt(i), layout_->arrays()[i].Bytes(size_));
  }
  return arrays;
}

std::span<const std::byte> Chunk::View(v1::Field field, const Piece& piece) const {
  if (!piece.contiguous()) return {};
  const std::byte* base = slot_;
  if (IsModelField(field)) {
    if (field != v1::FIELD_WEIGHT || !HoldsWeights()) return {};
  } else {
    const int64_t index = layout_->IndexOf(field);
    if (layout_->arrays()[index].format != kernels::MomentFormat::kFp32) return {};
    base = ArrayAt(index);
  }
  const int64_t width = SizeOf(WireDtype(field, dtype_));
  std::span<const std::byte> view;
  piece.ForEachRun([&](int64_t offset, int64_t, int64_t run) {
    view = {base + offset * width, static_cast<size_t>(run * width)};
  });
  return view;
}

void Chunk::Read(v1::Field field, const Piece& piece, std::byte* to) const {
  if (field == v1::FIELD_WEIGHT && HoldsWeights()) {
    const int64_t width = SizeOf(dtype_);
    piece.ForEachRun([&](int64_t offset, int64_t done, int64_t run) {
      std::memcpy(to + done * width, slot_ + offset * width, run * width);
    });
    return;
  }
  if (IsModelField(field)) {
    const int64_t index = field == v1::FIELD_WEIGHT ? 0 : layout_->IndexOf(v1::FIELD_AVERAGE);
    const auto* from = reinterpret_cast<const float*>(ArrayAt(index));
    piece.ForEachRun([&](int64_t offset, int64_t done, int64_t run) {
      kernels::Narrow(from + offset, run, dtype_, to + done * SizeOf(dtype_));
    });
    return;
  }
  const int64_t index = layout_->IndexOf(field);
  const StateArray& array = layout_->arrays()[index];
  const std::byte* const stored = ArrayAt(index);
  piece.ForEachRun([&](int64_t offset, int64_t done, int64_t run) {
    kernels::DecodeMoments(stored, array.format, array.sign, offset, run,
                           reinterpret_cast<float*>(to) + done);
  });
}

}  // namespace farstep::server
