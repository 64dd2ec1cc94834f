add_library(farstep_common STATIC
  address.cc bytes.cc decision.cc endpoint.cc layout.cc log.cc pinnable.cc placement.cc resources.cc
  secrets.cc shm.cc sockets.cc spill.cc wire.cc)
target_link_libraries(farstep_common
  PUBLIC farstep_proto absl::statusor absl::strings absl::str_format fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)

add_library(farstep_grpc_start STATIC grpc_start.cc)
target_link_libraries(farstep_grpc_start PUBLIC farstep_common PRIVATE PkgConfig::grpc)

add_subdirectory(ucx)
