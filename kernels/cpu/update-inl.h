// Runs a rule over a range, a block at a time. A block is small enough that whatever is widened or
// narrowed for it stays in the first-level cache. So each conversion is compiled once, not once for
// each rule, and memory is still read and written only once.

// Highway's include guard, which admits the file once for each instruction set.
#if defined(FARSTEP_KERNELS_CPU_UPDATE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSTEP_KERNELS_CPU_UPDATE_INL_H_
#undef FARSTEP_KERNELS_CPU_UPDATE_INL_H_
#else
#define FARSTEP_KERNELS_CPU_UPDATE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/cpu/moments-inl.h"
#include "kernels/cpu/random_bits-inl.h"
#include "kernels/cpu/rules-inl.h"
#include "kernels/cpu/targets.h"
#include "kernels/cpu/update.h"
#include "kernels/cpu/vectors-inl.h"
#include "kernels/random_bits.h"

HWY_BEFORE_NAMESPACE();
namespace farstep::kernels::HWY_NAMESPACE {

inline constexpr int64_t kUpdateBlock = kInt8Block;
inline constexpr int64_t kLineFloats = 16;
// In elements. On Zen 5, SGD needs this much and the other rules hardly mind.
inline constexpr int64_t kUpdateAhead = 512;

struct RuleBlock {
  int64_t size;
  const float* gradient;
  const float* master;
  float* new_master;
  std::array<void*, kMostMoments> moments;
  bool store_moments;
  uint64_t key;
  uint32_t first;
  // What to prefetch in place of `gradient`, which may be a copy.
  const void* stored_gradient;
  int64_t gradient_width;
};

template <class Arithmetic, class Format>
HWY_NOINLINE HWY_FLATTEN void AdvanceBlock(const Arithmetic& arithmetic, const RuleBlock& where) {
  // Copies, so that the compiler knows that no store changes them.
  const Arithmetic rule = arithmetic;
  const RuleBlock block = where;
  using Element = typename Format::Element;
  constexpr int kCount = MomentCount(Arithmetic::kRule);
  ForEachVector(0, block.size, [&](int64_t i, auto count) HWY_ATTR {
    if (i % kLineFloats == 0 || kLanes == kLineFloats) {
      const int64_t ahead = i + kUpdateAhead;
      PrefetchAt(block.stored_gradient, ahead * block.gradient_width);
      PrefetchAt(block.master, ahead * sizeof(float));
#pragma GCC unroll 3
      for (int k = 0; k < kCount; ++k) PrefetchAt(block.moments[k], ahead * sizeof(Element));
    }
    Floats moments[kMostMoments];
#pragma GCC unroll 3
    for (int k = 0; k < kCount; ++k) {
      moments[k] = Load<Format>(static_cast<const Element*>(block.moments[k]) + i, count);
    }
    const Floats gradient = Load<Fp32>(block.gradient + i, count);
    const Floats w = rule.Apply(gradient, Load<Fp32>(block.master + i, count), moments);
    Store<Fp32>(w, block.new_master + i, count);
    if (!block.store_moments) return;

    if constexpr (!std::is_same_v<Format, Fp32> && kCount > 0) {
      const Uints bits = RandomLanes(block.key, block.first + i);
      moments[0] = Dither(moments[0], hn::ShiftRight<16>(bits));
      // A maximum is rounded with its second moment, so that it stays the larger.
#pragma GCC unroll 2
      for (int k = 1; k < kCount; ++k) {
        moments[k] = Dither(moments[k], hn::And(bits, hn::Set(kU32, 0xffff)));
      }
    }
#pragma GCC unroll 3
    for (int k = 0; k < kCount; ++k) {
      Store<Format>(moments[k], static_cast<Element*>(block.moments[k]) + i, count);
    }
  });
}

inline HWY_FLATTEN void AverageBlock(const Lerp lerp, const float* master, int64_t size,
                                     float* average) {
  ForEachVector(0, size, [=](int64_t i, auto count) HWY_ATTR {
    PrefetchAt(average, (i + kUpdateAhead) * sizeof(float));
    const Floats mean = lerp(Load<Fp32>(average + i, count), Load<Fp32>(master + i, count));
    Store<Fp32>(mean, average + i, count);
  });
}

inline void AverageAlone(double decay, const float* master, int64_t size, float* average) {
  AverageBlock(Lerp(decay), master, size, average);
}

inline void DecodeInt8(const std::byte* block, MomentSign sign, float* to) {
  if (sign == MomentSign::kSigned) return Int8<MomentSign::kSigned>::Decode(block, to);
  Int8<MomentSign::kUnsigned>::Decode(block, to);
}

inline void EncodeHeaders(const float* from, MomentSign sign, std::byte* block) {
  if (sign == MomentSign::kSigned) return Int8<MomentSign::kSigned>::EncodeHeaders(from, block);
  Int8<MomentSign::kUnsigned>::EncodeHeaders(from, block);
}

inline void EncodeCodes(const float* from, MomentSign sign, std::optional<uint64_t> key,
                        uint32_t first, std::byte* block) {
  if (sign == MomentSign::kSigned)
    return Int8<MomentSign::kSigned>::EncodeCodes(from, key, first, block);
  Int8<MomentSign::kUnsigned>::EncodeCodes(from, key, first, block);
}

inline void EncodeInt8(const float* from, MomentSign sign, std::byte* block) {
  EncodeHeaders(from, sign, block);
  EncodeCodes(from, sign, std::nullopt, 0, block);
}

template <class Arithmetic>
void UpdateBy(const RuleStep& step, const RuleSpans& spans, const DtypeKernels& dtype, bool store) {
  constexpr int kCount = MomentCount(Arithmetic::kRule);
  const Arithmetic rule(step);
  const Lerp average(step.average_decay);
  const bool int8 = spans.format == MomentFormat::kInt8;
  const uint64_t key = ExtendKey(step.key, step.step);
  alignas(64) std::array<float, kUpdateBlock> widened;
  alignas(64) std::array<std::array<float, kUpdateBlock>, kMostMoments> decoded;

  RuleBlock block{
      .store_moments = store, .key = key, .gradient_width = SizeOf(spans.gradient_dtype)};
  for (int64_t at = 0; at < spans.size; at += kUpdateBlock) {
    block.size = std::min(kUpdateBlock, spans.size - at);
    // Elements 2^32 apart share their random bits, which does no harm.
    block.first = static_cast<uint32_t>(spans.first + at);
    block.master = spans.master + at;
    block.new_master = store ? spans.master + at : widened.data();
    block.stored_gradient =
        static_cast<const std::byte*>(spans.gradient) + at * block.gradient_width;
    if (spans.gradient_dtype == Dtype::kFp32) {
      block.gradient = static_cast<const float*>(block.stored_gradient);
    } else {
      dtype.widen(block.stored_gradient, block.size, widened.data());
      block.gradient = widened.data();
    }
    std::array<std::byte*, kMostMoments> stored{};
    for (int k = 0; k < kCount; ++k) {
      stored[k] = static_cast<std::byte*>(spans.moments[k]) + MomentBytes(spans.format, at);
      block.moments[k] = stored[k];
      if (!int8) continue;
      for (int64_t line = 0; line < kInt8BlockBytes; line += 64)
        PrefetchAt(stored[k], 2 * kInt8BlockBytes + line);
      DecodeInt8(stored[k], SignOf(Arithmetic::kRule, k), decoded[k].data());
      block.moments[k] = decoded[k].data();
    }

    if (store && step.fresh && spans.average != nullptr) {
      std::copy_n(block.master, block.size, spans.average + at);
    }
    if (kCount > 0 && spans.format == MomentFormat::kBf16) {
      AdvanceBlock<Arithmetic, TruncatedBf16>(rule, block);
    } else {
      AdvanceBlock<Arithmetic, Fp32>(rule, block);
    }

    // Headers end a long chain of dependent steps, so other work goes between them and their use.
    for (int k = 0; store && int8 && k < kCount; ++k) {
      EncodeHeaders(decoded[k].data(), SignOf(Arithmetic::kRule, k), stored[k]);
    }
    if (store && spans.average != nullptr) {
      AverageBlock(average, block.new_master, block.size, spans.average + at);
    }
    if (spans.weight != nullptr) {
      dtype.narrow(block.new_master, block.size,
                   static_cast<std::byte*>(spans.weight) + at * SizeOf(spans.weight_dtype));
    }
    for (int k = 0; store && int8 && k < kCount; ++k) {
      EncodeCodes(decoded[k].data(), SignOf(Arithmetic::kRule, k), ExtendKey(key, k), block.first,
                  stored[k]);
    }
  }
}

// `dtype` is the weight's. Without `store`, only the weights are written.
inline void UpdateByRule(const RuleStep& step, const RuleSpans& spans, const DtypeKernels& dtype,
                         bool store) {
  switch (step.rule) {
    case Rule::kAdam:
      return UpdateBy<AdamRule<Rule::kAdam>>(step, spans, dtype, store);
    case Rule::kAmsgrad:
      return UpdateBy<AdamRule<Rule::kAmsgrad>>(step, spans, dtype, store);
    case Rule::kMomentumSgd:
      if (step.momentum != 0)
        return UpdateBy<SgdRule<Rule::kMomentumSgd>>(step, spans, dtype, store);
      [[fallthrough]];
    case Rule::kSgd:
      return UpdateBy<SgdRule<Rule::kSgd>>(step, spans, dtype, store);
    case Rule::kLion:
      return UpdateBy<LionRule>(step, spans, dtype, store);
    case Rule::kAdagrad:
      return UpdateBy<AdagradRule>(step, spans, dtype, store);
  }
}

}  // namespace farstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FARSTEP_KERNELS_CPU_UPDATE_INL_H_
