include(kernel.cmake)

add_executable(push_bench push_bench.cc)
target_link_libraries(push_bench PRIVATE farstep_client)

# The native half of rules.py, which loads it with ctypes.
add_library(rules_bench MODULE rules.cc rules_roof.cc)
target_link_libraries(rules_bench PRIVATE farstep_kernels hwy::hwy Threads::Threads)

add_executable(light_ranks light_ranks.cc)
target_link_libraries(light_ranks PRIVATE farstep_client)
