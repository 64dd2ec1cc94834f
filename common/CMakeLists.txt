add_library(farstep_common STATIC
  base/bytes.cc base/log.cc base/pinnable.cc base/resources.cc
  net/address.cc net/secrets.cc net/shm.cc net/sockets.cc
  protocol/decision.cc protocol/endpoint.cc protocol/error_detail.cc protocol/group_options.cc
  protocol/layout.cc protocol/placement.cc protocol/replica_planner.cc protocol/replicas.cc
  protocol/spill.cc protocol/state_layout.cc protocol/weight_targets.cc protocol/wire.cc)
target_link_libraries(farstep_common
  PUBLIC farstep_proto absl::statusor absl::strings absl::str_format fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)
compile_by_folder(farstep_common)

add_library(farstep_grpc_start STATIC net/grpc_start.cc)
target_link_libraries(farstep_grpc_start PUBLIC farstep_common PRIVATE PkgConfig::grpc)

add_subdirectory(net/ucx)
