#include "common/protocol/placement.h"

#include <numeric>

namespace farstep {

void Redeal(std::span<Placed> chunks, std::vector<int64_t> capacities, bool level) {
  std::vector<int64_t> loads(capacities.size());
  double total = 0;
  for (const Placed& chunk : chunks) {
    total += static_cast<double>(chunk.bytes);
    if (chunk.place != kNowhere) loads[chunk.place] += chunk.bytes;
  }
  const double fullness = total / std::accumulate(capacities.begin(), capacities.end(), 1.0);
  // The fraction of its bytes that each place gives up, and how many it is behind with.
  std::vector<double> excess(capacities.size());
  std::vector<double> owed(capacities.size());
  for (size_t place = 0; level && place < capacities.size(); ++place) {
    const double share = fullness * static_cast<double>(capacities[place]);
    const auto load = static_cast<double>(loads[place]);
    if (load <= share) continue;
    excess[place] = 1 - share / load;
    capacities[place] = 0;  // It takes nothing from others.
  }
  for (Placed& chunk : chunks) {
    if (chunk.place == kNowhere) continue;
    const auto bytes = static_cast<double>(chunk.bytes);
    owed[chunk.place] += excess[chunk.place] * bytes;
    if (owed[chunk.place] <= bytes / 2) continue;
    owed[chunk.place] -= bytes;
    loads[chunk.place] -= chunk.bytes;
    chunk.place = kNowhere;
  }
  ChunkPlacer placer(std::move(capacities), std::move(loads));
  for (Placed& chunk : chunks) {
    if (chunk.place == kNowhere) chunk.place = placer.Deal(chunk.bytes);
  }
}

}  // namespace farstep
