#include "common/protocol/replica_planner.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/seeded.h"

namespace farstep {
namespace {

using Servers = std::vector<ReplicaPlanner::Server>;
using Chunks = std::vector<ReplicaPlanner::Chunk>;

constexpr int64_t kCapacity = 10'000;

Servers On(const std::string& hosts) {
  Servers servers;
  for (const char host : hosts) servers.push_back({.host = {host}, .room = kCapacity});
  return servers;
}

Chunks Dealt(const Servers& servers, int count) {
  ReplicaPlanner planner(servers, {});
  Chunks chunks(count);
  for (ReplicaPlanner::Chunk& chunk : chunks) chunk = {1, planner.Deal(1)};
  return chunks;
}

int64_t CopiesOn(const Chunks& chunks, int server) {
  return std::ranges::count_if(chunks, [&](const auto& chunk) { return chunk.pair.Has(server); });
}

// Carries plans out until there is none, and returns the number of copies.
int Mend(Servers servers, Chunks& chunks) {
  for (int made = 0;;) {
    for (int server = 0; server < std::ssize(servers); ++server) {
      servers[server].room = kCapacity - CopiesOn(chunks, server);
    }
    const auto copies = ReplicaPlanner(servers, chunks).Mend(chunks);
    if (copies.empty()) return made;
    for (const ReplicaPlanner::Copy& copy : copies) {
      const Pair before = std::exchange(chunks[copy.chunk].pair, copy.pair);
      EXPECT_TRUE(before.Has(copy.source) && servers[copy.source].live);
      EXPECT_TRUE(!before.Has(copy.target) && copy.pair.Has(copy.target));
      EXPECT_TRUE(before.Has(copy.pair.primary) || before.Has(copy.pair.backup));
      ++made;
    }
  }
}

TEST(ReplicaPlannerTest, CopiesGoToTwoHostsAndEachServerGetsItsShareOfPrimaries) {
  for (const std::string hosts : {"ab", "abc", "aabb", "aaaa", "aabbcc"}) {
    const Chunks chunks = Dealt(On(hosts), 600);
    const auto servers = static_cast<int>(hosts.size());
    for (const auto& [bytes, pair] : chunks) {
      ASSERT_NE(pair.primary, pair.backup);
      ASSERT_TRUE(hosts == "aaaa" || hosts[pair.primary] != hosts[pair.backup]);
    }
    for (int server = 0; server < servers; ++server) {
      EXPECT_NEAR(CopiesOn(chunks, server), 1200.0 / servers, 2) << hosts;
      const auto serves = [&](const auto& chunk) { return chunk.pair.primary == server; };
      EXPECT_NEAR(std::ranges::count_if(chunks, serves), 600.0 / servers, 2) << hosts;
    }
  }
}

TEST(ReplicaPlannerTest, OnlyWhatALostOrLeavingServerHadIsCopied) {
  Seeded random;
  for (int round = 0; round < 50; ++round) {
    Servers servers = On(std::string("abcdefg").substr(0, random.Between(3, 7)));
    Chunks chunks = Dealt(servers, static_cast<int>(random.Between(1, 300)));
    const auto gone = static_cast<int>(random.Between(0, std::ssize(servers) - 1));
    servers[gone].live = servers[gone].leaving = round % 2 == 0;
    const int64_t had = CopiesOn(chunks, gone);
    EXPECT_EQ(Mend(servers, chunks), had);
    EXPECT_EQ(CopiesOn(chunks, gone), 0);
    for (const auto& [bytes, pair] : chunks) ASSERT_NE(pair.primary, pair.backup);
  }
}

TEST(ReplicaPlannerTest, ANewcomerTakesItsShareFromAllOverTheModel) {
  Chunks chunks = Dealt(On("abc"), 1200);
  Servers servers = On("abcd");
  servers[3].newcomer = true;
  EXPECT_NEAR(Mend(servers, chunks), 600, 3);
  for (int server = 0; server < 4; ++server) EXPECT_NEAR(CopiesOn(chunks, server), 600, 3);
  for (auto part = chunks.begin(); part != chunks.end(); part += 100) {
    EXPECT_NEAR(CopiesOn({part, part + 100}, 3), 50, 15);
  }
}

TEST(ReplicaPlannerTest, CopiesOnOneHostMoveApartOnceThereIsAnother) {
  Chunks chunks = Dealt(On("aa"), 10);
  EXPECT_EQ(Mend(On("aab"), chunks), 10);
  EXPECT_EQ(CopiesOn(chunks, 2), 10);
}

TEST(ReplicaPlannerTest, WhatFitsNowhereIsCounted) {
  const Chunks chunks = Dealt(On("ab"), 10);
  Servers servers = On("abc");
  servers[0].live = false;
  servers[2].room = 4;
  ReplicaPlanner planner(servers, chunks);
  EXPECT_EQ(planner.Mend(chunks).size(), 4);
  EXPECT_EQ(planner.unplaced(), 6);
}

}  // namespace
}  // namespace farstep
