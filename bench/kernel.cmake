# The native half of bench/kernel.py, which loads it with ctypes.
add_library(kernel_bench MODULE ${CMAKE_CURRENT_LIST_DIR}/kernel.cc
                                ${CMAKE_CURRENT_LIST_DIR}/kernel_roof.cc)
find_package(hwy CONFIG REQUIRED)
target_link_libraries(kernel_bench PRIVATE farstep_server hwy::hwy Threads::Threads)
set_target_properties(kernel_bench PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bench)
