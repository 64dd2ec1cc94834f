#include "common/protocol/spill.h"

namespace farstep {
namespace {

// What is dealt to a server's memory before any disk is used. A server without one needs an eighth
// of it to sum, and a share can be a chunk too large.
double BeforeDisks(const Room& room) {
  return std::max(0.85 * static_cast<double>(room.in_memory) - 16.0 * kChunkElements, 0.0);
}

}  // namespace

Room RoomOn(const v1::DescribeReply& server, int64_t state, int64_t slots) {
  const int64_t free = server.memory_free();
  if (!server.has_spill() || state == 0) return {free, free};
  auto most = static_cast<double>(free + server.spill().free());
  if (slots > 0) {
    most = std::min(most, static_cast<double>(free + server.spill().movable()) *
                              static_cast<double>(state) / static_cast<double>(slots));
  }
  return {free, std::max(free, static_cast<int64_t>(most))};
}

std::vector<int64_t> Shares(std::span<const Room> rooms, int64_t state) {
  double least = 0;
  double most = 0;
  bool disks = false;
  for (const Room& room : rooms) {
    least += BeforeDisks(room);
    most += static_cast<double>(room.in_all);
    disks |= room.in_all > room.in_memory;
  }
  const double excess = static_cast<double>(state) - least;
  std::vector<int64_t> shares;
  for (const Room& room : rooms) {
    const double base = BeforeDisks(room);
    const double reach = static_cast<double>(room.in_all) - base;
    shares.push_back(disks && excess > 0
                         ? static_cast<int64_t>(base + reach * excess / (most - least))
                         : room.in_memory);
  }
  return shares;
}

}  // namespace farstep
