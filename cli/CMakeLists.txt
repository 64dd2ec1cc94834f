find_package(CLI11 CONFIG REQUIRED)
pkg_check_modules(crypto REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.71)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)

add_executable(farstep_cli
  activations.cc advice.cc base_model.cc bench.cc checkpoint.cc drain.cc estimate.cc export.cc
  flags.cc framework_checkpoint.cc job.cc job_export.cc job_move.cc job_save.cc job_shares.cc main.cc
  metrics.cc metrics_endpoint.cc model_size.cc plan.cc plan_flags.cc python.cc redundancy.cc serve.cc
  settings.cc status.cc survey.cc takeover.cc
  doctor/access.cc doctor/devices.cc doctor/host.cc doctor/report.cc doctor/server.cc)
set_target_properties(farstep_cli PROPERTIES
  OUTPUT_NAME farstep RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_definitions(farstep_cli PRIVATE FARSTEP_VERSION="${PROJECT_VERSION}")
if(NOT FARSTEP_SANITIZE)
  pkg_check_modules(jemalloc REQUIRED IMPORTED_TARGET jemalloc)
  target_link_libraries(farstep_cli PRIVATE PkgConfig::jemalloc)
endif()
target_link_libraries(farstep_cli
  PRIVATE farstep_server farstep_client CLI11::CLI11 nlohmann_json::nlohmann_json
          PkgConfig::crypto PkgConfig::microhttpd PkgConfig::prometheus)
compile_by_folder(farstep_cli)

install(TARGETS farstep_cli COMPONENT native)
if(SKBUILD)
  install(TARGETS farstep_cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
endif()
