// The reference is the format as kernels/quantize.h describes it, computed in double.

#include "kernels/cpu/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/cpu/float_mode.h"
#include "kernels/cuda/quantize_tile.h"
#include "tests/kernels/support.h"

namespace farstep::kernels {
namespace {

using Payload = std::vector<std::byte>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double ScaleOf(const Payload& payload, int bits, int64_t element) {
  const std::byte* group = &payload[element / 32 * (2 + 4 * bits)];
  return Decode(static_cast<uint32_t>(group[0]) | static_cast<uint32_t>(group[1]) << 8,
                Dtype::kBf16);
}

int CodeOf(const Payload& payload, int bits, int64_t element) {
  const int64_t own = element % 32;
  const auto byte = static_cast<int>(payload[element / 32 * (2 + 4 * bits) + 2 + own % (4 * bits)]);
  const int code = bits == 8 ? byte : byte >> own / 16 * 4 & 15;
  return code < 1 << (bits - 1) ? code : code - (1 << bits);
}

class QuantizeTest : public KernelTest {
 protected:
  static double Largest() { return Decode(Encode(kInfinity, dtype()) - 1, dtype()); }
  static int LowestExponent() { return dtype() == Dtype::kFp16 ? -25 : -135; }
  static int HighestExponent() { return dtype() == Dtype::kFp16 ? 15 : 127; }

  QuantizeSpec Spec(int bits) {
    return {.key = random_(),
            .first = static_cast<uint32_t>(random_() % 100000),
            .dtype = dtype(),
            .bits = static_cast<uint8_t>(bits)};
  }

  // Each group lies within a few exponents, anywhere in the dtype's range.
  std::vector<double> Groups(int64_t size) {
    std::vector<double> values;
    while (std::ssize(values) < size) {
      const int span = HighestExponent() - LowestExponent();
      const int highest = LowestExponent() + 1 + static_cast<int>(random_() % span);
      for (const double value : RandomValues(32, highest - 6, highest)) {
        values.push_back(random_() % 16 == 0 ? 0 : value);
      }
    }
    values.resize(size);
    return values;
  }

  static Payload Quantized(const QuantizeSpec& spec, Array& values) {
    // Misaligned, and before a sentinel.
    Payload payload(QuantizedBytes(values.size(), spec.bits) + 2, std::byte{0xee});
    Quantize(spec, values.data(), values.size(), &payload[1]);
    EXPECT_TRUE(payload.front() == std::byte{0xee} && payload.back() == std::byte{0xee});
    return {payload.begin() + 1, payload.end() - 1};
  }

  std::vector<double> Dequantized(const Payload& payload, int bits, int64_t size) {
    Array array(dtype(), size, RandomOffset());
    Dequantize(payload.data(), bits, size, dtype(), array.data());
    std::vector<double> values(size);
    for (int64_t i = 0; i < size; ++i) values[i] = array[i];
    return values;
  }
};

TEST_P(QuantizeTest, EachValueBecomesExactlyOneOfTheMultiplesAroundIt) {
  for (const int bits : {8, 4}) {
    for (const int64_t size : TestLengths()) {
      Array values(dtype(), Groups(size), RandomOffset());
      const Payload payload = Quantized(Spec(bits), values);
      ASSERT_EQ(payload.size(), (size + 31) / 32 * (2 + 4 * bits));
      const std::vector<double> decoded = Dequantized(payload, bits, size);
      for (int64_t i = 0; i < size; ++i) {
        const double scale = ScaleOf(payload, bits, i);
        ASSERT_EQ(decoded[i], CodeOf(payload, bits, i) * scale) << i << " of " << size;
        ASSERT_LT(std::abs(decoded[i] - values[i]), scale) << i << " of " << size;
      }
    }
  }
}

TEST_P(QuantizeTest, AScaleIsTheLeastThatReachesItsGroupsPeak) {
  const double least = dtype() == Dtype::kFp16 ? 0x1p-24 : 0x1p-126;
  Array values(dtype(), Groups(32 * 2000));
  for (const int bits : {8, 4}) {
    const Payload payload = Quantized(Spec(bits), values);
    for (int64_t first = 0; first < values.size(); first += 32) {
      double needed = least;
      for (int64_t i = first; i < first + 32; ++i) {
        needed = std::max(needed, std::abs(values[i]) / (bits == 8 ? 127 : 7));
      }
      double spacing = std::ldexp(1, std::ilogb(needed) - (bits == 8 ? 0 : 4));
      if (dtype() == Dtype::kFp16) spacing = std::max(spacing, least);
      ASSERT_EQ(ScaleOf(payload, bits, first), std::ceil(needed / spacing) * spacing) << first;
    }
  }
}

TEST_P(QuantizeTest, TheMeanOverKeysIsTheValueUpToTheEndOfTheRange) {
  constexpr int kKeys = 4000;
  std::vector<double> given = Groups(96);
  for (int i = 0; i < 32; ++i) given.push_back((i % 2 == 0 ? 1 : -1) * Largest() * (1 - i / 256.0));
  Array values(dtype(), given);
  for (const int bits : {8, 4}) {
    std::vector<double> errors(given.size());
    Payload payload;
    for (int key = 0; key < kKeys; ++key) {
      payload = Quantized(Spec(bits), values);
      const std::vector<double> decoded = Dequantized(payload, bits, values.size());
      for (int64_t i = 0; i < values.size(); ++i) errors[i] += decoded[i] - values[i];
    }
    for (int64_t i = 0; i < values.size(); ++i) {
      // One rounding's standard deviation is at most half of the scale.
      ASSERT_NEAR(errors[i] / ScaleOf(payload, bits, i), 0, 5 * std::sqrt(kKeys) / 2) << i;
    }
  }
}

TEST_P(QuantizeTest, AValueThatIsNotFiniteSpoilsItsGroupAndNoOther) {
  for (const int bits : {8, 4}) {
    for (const double bad : {kInfinity, -kInfinity, std::nan("")}) {
      for (int64_t at = 0; at < 70; ++at) {
        Array values(dtype(), Groups(70));
        values.Set(at, bad);
        const std::vector<double> decoded = Dequantized(Quantized(Spec(bits), values), bits, 70);
        for (int64_t i = 0; i < 70; ++i) ASSERT_EQ(std::isfinite(decoded[i]), i / 32 != at / 32);
      }
    }
  }
}

TEST_P(QuantizeTest, TheBitsAreThoseOfTheGpusThreadsWhateverTheFloatMode) {
  for (const int bits : {8, 4}) {
    for (const int64_t size : {1, 31, 32, 33, 1025, 8191, 8192}) {
      for (const uint32_t run : {0, 1, 45, 64}) {
        Array values(dtype(), Groups(size), run == 0 ? 0 : RandomOffset());
        for (const double odd : {Largest(), -0.99 * Largest(), kInfinity, std::nan("")}) {
          if (size > 100) values.Set(static_cast<int64_t>(random_() % size), odd);
        }
        QuantizeSpec spec = Spec(bits);
        if (run > 0) spec = {spec.key, spec.first, 1 + run / 2, run, 19, spec.dtype, spec.bits};
        Payload expected(QuantizedBytes(size, bits));
        const Tile tile{static_cast<std::byte*>(values.data()), expected.data(),
                        static_cast<uint32_t>(size * SizeOf(dtype()))};
        for (uint32_t thread = 0; thread < kTileThreads; ++thread) {
          QuantizeShare(tile, &spec, thread);
        }
        const ScopedFloatMode mode(Subnormals::kFlush);
        ASSERT_EQ(Quantized(spec, values), expected) << size << " in runs of " << run;
      }
    }
  }
}

TEST_P(QuantizeTest, AnyBytesDecodeAsTheFormatSays) {
  constexpr int64_t kSize = 32 * 3000 + 5;
  for (const int bits : {8, 4}) {
    Payload payload(QuantizedBytes(kSize, bits));
    for (std::byte& byte : payload) byte = static_cast<std::byte>(random_());
    payload[0] = std::byte{0x80};  // The first scale is infinite.
    payload[1] = std::byte{0x7f};
    const std::vector<double> decoded = Dequantized(payload, bits, kSize);
    for (int64_t i = 0; i < kSize; ++i) {
      const double scale = ScaleOf(payload, bits, i);
      if (!std::isfinite(scale)) {
        ASSERT_TRUE(std::isnan(decoded[i])) << i;
        continue;
      }
      const double value = std::clamp(CodeOf(payload, bits, i) * scale, -Largest(), Largest());
      ASSERT_EQ(decoded[i], Decode(Encode(value, dtype()), dtype())) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, QuantizeTest, testing::ValuesIn(KernelParams()), KernelParamName);

}  // namespace
}  // namespace farstep::kernels
