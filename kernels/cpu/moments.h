// The formats in which an update rule's moments are stored, and their conversions to and from fp32.
//
// In every format, zeroed memory holds zeros. An array needs the alignment of a float.
//
// An int8 array is a series of blocks of 256 elements, the last one padded with zeros. Element i of
// a block is in group i % 16, so that a vector's lanes are groups and nothing is reduced across
// lanes. A group is a small floating-point format of its own: 255 consecutive fp32 magnitudes (127
// if the moment is signed) out of those whose low `shift` bits are zero. It takes the least shift
// that spans its nonzero elements. So the error is relative to each element, not to the largest,
// and an outlier costs the others one bit of precision each time that it doubles the span of their
// exponents. A block is little-endian:
//
//   headers   16 bits for each group: bits 30 to 18 of its lowest magnitude, then shift - 16
//   codes     four rows of a 32-bit word for each group; byte k of row r is element
//             16 * (4 * r + k) + group
//
// Code 0 is zero, and code c has the bits lowest + ((c - 1) << shift). A signed moment's code has
// the sign on top. Its shift stops at 21, and elements below 2^-31 of the group's largest may
// become zero. An unsigned one's goes to 23, which spans all of fp32: no normal number ever becomes
// zero. It drops a sign, and holds a NaN as infinity. Subnormals count as zero.

#ifndef FARSTEP_KERNELS_CPU_MOMENTS_H_
#define FARSTEP_KERNELS_CPU_MOMENTS_H_

#include <cstdint>

namespace farstep::kernels {

enum class MomentFormat : uint8_t { kFp32, kBf16, kInt8 };

// A sum or mean of squares is unsigned, which gives int8 one more bit.
enum class MomentSign : uint8_t { kSigned, kUnsigned };

inline constexpr int64_t kInt8Block = 256;
inline constexpr int64_t kInt8Groups = 16;
inline constexpr int64_t kInt8BlockBytes = 2 * kInt8Groups + kInt8Block;

// A range that is written starts at a multiple of this in its tensor, and ends at one or at the
// tensor's end.
constexpr int64_t MomentAlignment(MomentFormat format) {
  return format == MomentFormat::kInt8 ? kInt8Block : 1;
}

// The size of an array, which is also the offset of an aligned element.
constexpr int64_t MomentBytes(MomentFormat format, int64_t elements) {
  if (format != MomentFormat::kInt8) return elements * (format == MomentFormat::kFp32 ? 4 : 2);
  return (elements + kInt8Block - 1) / kInt8Block * kInt8BlockBytes;
}

// Reads elements [first, first + size) of the array at `stored`, exactly. Any range will do.
void DecodeMoments(const void* stored, MomentFormat format, MomentSign sign, int64_t first,
                   int64_t size, float* to);

// Writes an aligned range, rounded to nearest. Values that came from DecodeMoments are kept
// exactly, so state may travel as fp32. Both functions give the same bits on every instruction set.
// To change part of an int8 block, decode it and encode it again; that may round the rest of it.
void EncodeMoments(const float* from, int64_t size, MomentFormat format, MomentSign sign, void* to);

}  // namespace farstep::kernels

#endif  // FARSTEP_KERNELS_CPU_MOMENTS_H_
