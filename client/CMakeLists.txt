add_subdirectory(device)

add_library(farstep_client STATIC
  base/batch.cc base/proto_convert.cc
  cluster/bandwidth_estimator.cc cluster/discovery.cc cluster/failover.cc cluster/holder.cc
  cluster/server_client.cc cluster/server_group.cc cluster/server_monitor.cc cluster/view_decider.cc
  coordination/chunk_stager.cc coordination/coordinator.cc coordination/heartbeat.cc
  coordination/joining.cc coordination/leader.cc coordination/merge_proposals.cc
  coordination/placing.cc coordination/publishing.cc coordination/rank_context.cc
  coordination/rebuilder.cc coordination/recruiter.cc coordination/step_calls.cc
  job.cc reader.cc
  lifecycle/job_survey.cc lifecycle/leader_tasks.cc lifecycle/loader.cc lifecycle/locate.cc
  lifecycle/locate_replicas.cc lifecycle/migration.cc lifecycle/open_job.cc
  lifecycle/operator_save.cc lifecycle/rearrange.cc lifecycle/reconcile.cc
  lifecycle/resume_replicas.cc lifecycle/saver.cc lifecycle/snapshot_writer.cc
  lifecycle/takeover_checks.cc
  reading/find_job.cc reading/job_follower.cc
  transfer/commit_forecast.cc transfer/edit_search.cc transfer/frame_planner.cc
  transfer/offered_weights.cc transfer/pull_receiver.cc transfer/quantized_frame.cc
  transfer/state_copier.cc transfer/transfer_engine.cc
  transport/data_transport.cc transport/grpc.cc transport/received_error.cc
  transport/resolver.cc transport/shm.cc transport/transport_selector.cc transport/ucx.cc)
target_link_libraries(farstep_client
  PUBLIC farstep_checkpoint farstep_common farstep_device farstep_kernels
  PRIVATE farstep_grpc_start farstep_ucx PkgConfig::grpc)
compile_by_folder(farstep_client)

# The installed library. It is shared, so that its users need no package but Abseil.
add_library(farstep SHARED $<TARGET_OBJECTS:farstep_client>)
add_library(farstep::farstep ALIAS farstep)
set_target_properties(farstep PROPERTIES
  LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(farstep PUBLIC cxx_std_20)
target_link_libraries(farstep
  PUBLIC absl::statusor
  PRIVATE farstep_checkpoint farstep_common farstep_device farstep_grpc_start farstep_kernels
          farstep_ucx PkgConfig::grpc)

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/farstep)
write_basic_package_version_file(farstep-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS farstep EXPORT farstep-targets COMPONENT native
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/farstep TYPE INCLUDE COMPONENT native)
install(EXPORT farstep-targets NAMESPACE farstep:: DESTINATION ${package_dir} COMPONENT native)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/farstep-config.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/farstep-config-version.cmake
  DESTINATION ${package_dir} COMPONENT native)
