# Shared by the native build and the aarch64 cross build.
set(kernel_test_sources adam_test.cc checksum_test.cc convert_test.cc copy_test.cc delta_test.cc
                        dispatch_test.cc quantize_test.cc random_bits_test.cc
                        sum_of_squares_test.cc support.cc moments_test.cc update_test.cc)
list(TRANSFORM kernel_test_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
