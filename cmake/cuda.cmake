# Finds the CUDA Toolkit, and sets FARSTEP_WITH_CUDA and FARSTEP_CUDA_ROOT.
#
# CMake's own CUDA language is not used: the library links no CUDA runtime, and the toolkit that pip
# installs is not laid out as CMake expects.

set(FARSTEP_CUDA AUTO CACHE STRING "Build the CUDA path: ON, OFF, or AUTO where nvcc works")
set(FARSTEP_CUDA_ARCH all-major CACHE STRING "Value for nvcc's -arch, such as sm_90")

set(farstep_nvcc_flags -std=c++17 --expt-relaxed-constexpr -I${PROJECT_SOURCE_DIR}
                       -I${PROJECT_SOURCE_DIR}/include)

# farstep_nvcc(OUTPUT SOURCE FLAG...): compiles a file of the current folder.
function(farstep_nvcc output source)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${FARSTEP_NVCC} ${farstep_nvcc_flags} -arch=${FARSTEP_CUDA_ARCH} ${ARGN}
            -MD -MF ${output}.d -o ${output} ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source}
    DEPFILE ${output}.d
    COMMENT "Compiling ${source} with nvcc for ${FARSTEP_CUDA_ARCH}"
    VERBATIM)
endfunction()

# Sets `result` to the reason why CUDA code cannot be built, or to nothing.
function(farstep_find_cuda result)
  set(${result} "" PARENT_SCOPE)
  find_program(FARSTEP_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT FARSTEP_NVCC)
    set(${result} "nvcc was not found" PARENT_SCOPE)
    return()
  endif()
  file(REAL_PATH ${FARSTEP_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH bin)
  cmake_path(GET bin PARENT_PATH root)
  set(FARSTEP_CUDA_ROOT ${root} PARENT_SCOPE)
  if(FARSTEP_WORKING_NVCC AND NOT FARSTEP_WORKING_NVCC STREQUAL nvcc)
    foreach(of_another_toolkit CUDA_INCLUDE_DIR SHARED_CUDART NCCL NCCL_INCLUDE_DIR)
      unset(FARSTEP_${of_another_toolkit} CACHE)
    endforeach()
  endif()
  find_path(FARSTEP_CUDA_INCLUDE_DIR cuda.h HINTS ${root}/include)
  if(NOT FARSTEP_CUDA_INCLUDE_DIR)
    set(${result} "cuda.h was not found beside ${nvcc}" PARENT_SCOPE)
    return()
  endif()
  # An nvcc that refuses the host's compiler must not break an installation that needs no GPU.
  if(NOT FARSTEP_WORKING_NVCC STREQUAL nvcc)
    execute_process(
      COMMAND ${FARSTEP_NVCC} ${farstep_nvcc_flags} --ptx -o ${PROJECT_BINARY_DIR}/CMakeFiles/try.ptx
              ${PROJECT_SOURCE_DIR}/kernels/cuda/kernels.cu
      RESULT_VARIABLE failed ERROR_VARIABLE errors)
    if(failed)
      set(${result} "${nvcc} failed: ${errors}" PARENT_SCOPE)
      return()
    endif()
    set(FARSTEP_WORKING_NVCC ${nvcc} CACHE INTERNAL "")
  endif()
endfunction()

set(FARSTEP_WITH_CUDA OFF)
if(FARSTEP_CUDA)
  farstep_find_cuda(no_cuda)
  if(no_cuda STREQUAL "")
    set(FARSTEP_WITH_CUDA ON)
  elseif(FARSTEP_CUDA STREQUAL "AUTO")
    message(NOTICE "Building without the CUDA path: ${no_cuda}")
  else()
    message(FATAL_ERROR "FARSTEP_CUDA is on, but ${no_cuda}")
  endif()
endif()

# For the tests and examples, which play the trainer's part.
if(FARSTEP_WITH_CUDA AND FARSTEP_TESTS)
  # Shared, so that the simulated GPU can take its place. pip's toolkit has only the numbered name.
  find_library(FARSTEP_SHARED_CUDART NAMES cudart libcudart.so.13 libcudart.so.12
    HINTS ${FARSTEP_CUDA_ROOT} PATH_SUFFIXES lib64 lib NAMES_PER_DIR REQUIRED)
  add_library(farstep_cudart INTERFACE)
  target_include_directories(farstep_cudart SYSTEM INTERFACE ${FARSTEP_CUDA_INCLUDE_DIR})
  target_link_libraries(farstep_cudart INTERFACE ${FARSTEP_SHARED_CUDART} ${CMAKE_DL_LIBS})
endif()
