#ifndef FARSTEP_COMMON_PROTOCOL_PLACEMENT_H_
#define FARSTEP_COMMON_PROTOCOL_PLACEMENT_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace farstep {

// Deals chunks to places (servers, or a server's NUMA nodes) in proportion to their capacities.
// Neighbouring chunks go to different places, so every link is busy during any one layer.
class ChunkPlacer {
 public:
  // `loads` is what each place holds already, in the unit of `Deal`.
  ChunkPlacer(std::vector<int64_t> capacities, std::vector<int64_t> loads)
      : capacities_(std::move(capacities)), loads_(std::move(loads)) {}

  // Picks the place that is least full with the chunk on it.
  int Deal(int64_t bytes) {
    const auto fullness = [&](size_t place) {
      return static_cast<double>(loads_[place] + bytes) /
             static_cast<double>(std::max<int64_t>(capacities_[place], 1));
    };
    size_t best = 0;
    for (size_t place = 1; place < loads_.size(); ++place) {
      if (fullness(place) < fullness(best)) best = place;
    }
    loads_[best] += bytes;
    return static_cast<int>(best);
  }

  const std::vector<int64_t>& loads() const { return loads_; }

 private:
  std::vector<int64_t> capacities_;
  std::vector<int64_t> loads_;
};

// A chunk's place, or kNowhere if that is no longer one of them.
inline constexpr int kNowhere = -1;
struct Placed {
  int64_t bytes = 0;
  int place = kNowhere;
};

// Deals again the chunks that have lost their place. With `level`, a place that holds more than its
// share also gives up the excess, from all over the model. No other chunk moves.
void Redeal(std::span<Placed> chunks, std::vector<int64_t> capacities, bool level);

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_PLACEMENT_H_
