# Toolchain for the portable wheel: GCC, glibc 2.28 and the libraries of the conda environment that
# tools/wheel/conda-packages.txt describes. FARSTEP_CONDA is that environment's folder.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FARSTEP_CONDA)
set(CMAKE_CXX_COMPILER ${FARSTEP_CONDA}/bin/x86_64-conda-linux-gnu-c++)

# A package of the host's would need the host's glibc.
set(CMAKE_PREFIX_PATH ${FARSTEP_CONDA})
set(CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)
# Debian's pkg-config takes minutes to walk the files of this Abseil.
set(PKG_CONFIG_EXECUTABLE ${FARSTEP_CONDA}/bin/pkgconf CACHE FILEPATH "")
set(ENV{PKG_CONFIG_LIBDIR} ${FARSTEP_CONDA}/lib/pkgconfig)
unset(ENV{PKG_CONFIG_PATH})
# CMake's own module for Protobuf does not know that it now needs Abseil.
set(CMAKE_FIND_PACKAGE_PREFER_CONFIG ON)

# gRPC names many libraries that nothing uses, and the wheel would carry them all.
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,--as-needed)
set(CMAKE_MODULE_LINKER_FLAGS_INIT -Wl,--as-needed)
