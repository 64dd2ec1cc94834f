add_subdirectory(kernels)

add_library(test_support STATIC client/cluster.cc kernels/support.cc)
target_link_libraries(test_support PUBLIC farstep_server farstep_client GTest::gmock GTest::gtest_main)
add_custom_target(farstep_tests DEPENDS kernels_test)
if(FARSTEP_WITH_CUDA)
  add_subdirectory(simulated_gpu)
endif()
add_subdirectory(client/device)

# One program and one CTest entry for each source folder.
function(add_folder_test folder)
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE sources)
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE test_support)
  compile_by_folder(${folder}_test)
  add_test(NAME ${folder} COMMAND ${folder}_test)
  add_dependencies(farstep_tests ${folder}_test)
endfunction()

add_folder_test(common
  base/bytes_test.cc base/lane_pool_test.cc net/address_test.cc protocol/decision_test.cc protocol/error_detail_test.cc
  protocol/layout_test.cc protocol/placement_test.cc protocol/replica_planner_test.cc
  protocol/state_layout_test.cc protocol/weight_targets_test.cc protocol/wire_test.cc)
add_folder_test(server
  host/host_test.cc host/memory_budget_test.cc host/workers_test.cc job/barrier_test.cc
  job/early_weights_test.cc
  job/step_machine_test.cc server_test.cc spill/spill_faults_test.cc spill/spill_test.cc
  store/chunk_test.cc store/raw_bytes_test.cc transport/admission_control_test.cc
  transport/listener_test.cc transport/transports_test.cc)
add_folder_test(client
  coordination/coordinator_test.cc coordination/ranks_test.cc faults_test.cc job_test.cc
  early_weights_test.cc layouts_test.cc reader_test.cc replicas_test.cc
  lifecycle/checkpoints_test.cc lifecycle/moves_test.cc lifecycle/operator_save_test.cc
  schedules_test.cc transfer/deltas_test.cc transfer/quantized_test.cc
  transport/received_error_test.cc)
# The client's tests take longest, so they run in parts, and ./dev check leaves out the slow ones.
function(add_slow_client_test part filter)
  add_test(NAME client_${part} COMMAND client_test --gtest_filter=${filter})
  set_tests_properties(client_${part} PROPERTIES LABELS slow COST 100)
endfunction()
add_slow_client_test(ucx *Ucx*)
add_slow_client_test(schedules SchedulesTest.*)
add_slow_client_test(grpc_and_shm *Grpc*:*Shm*-*Ucx*)
set_tests_properties(client PROPERTIES ENVIRONMENT GTEST_FILTER=-*Ucx*:SchedulesTest.*:*Grpc*:*Shm*)
add_folder_test(checkpoint crashes_test.cc files_test.cc manifest_test.cc view_log_test.cc)
foreach(call flock fsync ftruncate mkdir pread pwrite renameat unlinkat)
  target_link_options(checkpoint_test PRIVATE LINKER:--wrap=${call})
endforeach()
add_subdirectory(fuzz)

# It replaces the C library's threads, which a sanitizer must do itself.
if(NOT FARSTEP_SANITIZE)
  add_executable(simulation_test simulation/network.cc simulation/replicas_test.cc
    simulation/schedule.cc simulation/scheduler.cc simulation/training.cc)
  target_link_libraries(simulation_test
    PRIVATE farstep_server farstep_client GTest::gmock GTest::gtest_main)
  compile_by_folder(simulation_test)
  set_source_files_properties(simulation/scheduler.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  add_test(NAME simulation COMMAND simulation_test)
  set_tests_properties(simulation PROPERTIES LABELS slow COST 100)
  add_dependencies(farstep_tests simulation_test)
endif()

# A sanitized library cannot be loaded by a program that was built without the sanitizer.
if(NOT FARSTEP_SANITIZE)
  add_test(NAME installed_example COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/installed_example.sh
    ${CMAKE_COMMAND} ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} -G ${CMAKE_GENERATOR}
    -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})
  add_dependencies(farstep_tests farstep farstep_cli)
endif()
