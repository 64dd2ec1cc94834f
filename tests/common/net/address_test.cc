#include "common/net/address.h"

#include "tests/statuses.h"

namespace farstep {
namespace {

TEST(AddressTest, ReadsNamesAndBothIpVersions) {
  for (const std::string host : {"node-7.rack_2.example", "127.0.0.1", "[::1]", "[fe80::1%eth0]"}) {
    const Address address = ParseAddress(host + ":7070").value();
    EXPECT_EQ(address.host, host);
    EXPECT_EQ(address.port, 7070);
  }
}

TEST(AddressTest, TakesEveryPort) {
  EXPECT_EQ(ParseAddress("a:0").value().port, 0);
  EXPECT_EQ(ParseAddress("a:65535").value().port, 65535);
}

TEST(AddressTest, RefusesAnythingElseAndShowsTheForm) {
  for (const char* text :
       {"", "a", "7070", "a:", ":7070", "a:65536", "a:-1", "a:+1", "a: 1", "a:1 ", "a:http",
        "::1:7070", "[::1]", "[]:7070", "a b:1", "http://a:7070", "a:99999999999999999999"}) {
    EXPECT_FAILS(ParseAddress(text), kInvalidArgument, "HOST:PORT") << text;
  }
}

TEST(AddressTest, ListsSplitAtCommasAndWhiteSpace) {
  EXPECT_EQ(SplitAddresses(" a:1,b:2, c:3\nd:4,,"),
            (std::vector<std::string>{"a:1", "b:2", "c:3", "d:4"}));
  EXPECT_TRUE(SplitAddresses(" , ").empty());
}

TEST(AddressTest, OnlyAddressesThatCannotLeaveTheMachineAreLoopback) {
  for (const char* host : {"127.0.0.1", "127.8.9.1", "[::1]", "localhost"}) {
    EXPECT_TRUE(Address{host}.IsLoopback()) << host;
  }
  for (const char* host : {"0.0.0.0", "[::]", "10.0.0.127", "127.example", "localhost.example"}) {
    EXPECT_FALSE(Address{host}.IsLoopback()) << host;
  }
}

TEST(AddressTest, AServerMayBePinnedToOneAddressOfItsName) {
  for (const char* text : {"pool@10.0.0.1:7", "pool@[::1]:7", "pool:7"}) {
    const ServerAddress server = ParseServer(text).value();
    EXPECT_EQ(server.ToString(), text);
    EXPECT_EQ(server.Unpinned(), "pool:7");
  }
  for (const char* text : {"@a:1", "a@:1", "a@b", "a@b@c:1", "a:1@b:1", "a b@c:1"}) {
    EXPECT_FALSE(ParseServer(text).ok()) << text;
  }
}

}  // namespace
}  // namespace farstep
