add_executable(device_test host_test.cc)
# The kernels' per-thread functions read bytes as words.
target_compile_options(device_test PRIVATE -fno-strict-aliasing)
target_link_libraries(device_test PRIVATE test_support farstep_ucx)
add_test(NAME device COMMAND device_test)
set_tests_properties(device PROPERTIES LABELS slow)
add_dependencies(farstep_tests device_test)

if(NOT FARSTEP_WITH_CUDA)
  return()
endif()

# What runs on the simulated GPU and on a real one.
add_library(transfer_suite OBJECT rig.cc staging_buffer_test.cc transfer_test.cc transports_test.cc)
target_include_directories(transfer_suite SYSTEM PUBLIC ${FARSTEP_CUDA_INCLUDE_DIR})
target_link_libraries(transfer_suite PUBLIC test_support)

target_sources(device_test PRIVATE
  counts_test.cc driver_test.cc pinning_test.cc staging_pool_test.cc simulation.cc)
# Linked, so that the client's dlopen finds it and not a real driver.
target_link_libraries(device_test PRIVATE transfer_suite simulated_gpu)

add_executable(gpu_test gpu_test.cc)
target_link_libraries(gpu_test PRIVATE transfer_suite farstep_cudart)
add_test(NAME no_cuda_driver COMMAND gpu_test --gtest_filter=NoDriverTest.*)
add_test(NAME gpu COMMAND gpu_test --gtest_filter=-NoDriverTest.*)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "needs a CUDA GPU")
add_dependencies(farstep_tests gpu_test)
