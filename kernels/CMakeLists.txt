add_library(farstep_kernels STATIC cpu/delta.cc cpu/kernels.cc cpu/quantize.cc cpu/targets.cc
                                   cpu/update.cc)

# Only an explicit MulAdd may fuse, or a loop's body and tail could round differently. An update in
# place writes 16-bit weights over fp32 gradients, which type-based alias analysis rules out.
target_compile_options(farstep_kernels PRIVATE -ffp-contract=off -fno-strict-aliasing -fno-math-errno)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # Every such CPU has NEON, so nothing is detected and Highway's headers are enough.
  find_path(FARSTEP_HWY_INCLUDE_DIR hwy/highway.h REQUIRED)
  target_include_directories(farstep_kernels SYSTEM PRIVATE ${FARSTEP_HWY_INCLUDE_DIR})
else()
  find_package(hwy CONFIG REQUIRED)
  target_link_libraries(farstep_kernels PRIVATE hwy::hwy)
endif()
