add_library(farstep_checkpoint STATIC
  convert.cc files.cc locks.cc manifest.cc owner.cc safetensors.cc series.cc shard.cc
  view_log.cc)
target_link_libraries(farstep_checkpoint
  PUBLIC farstep_common PRIVATE farstep_kernels nlohmann_json::nlohmann_json PkgConfig::xxhash)
compile_by_folder(farstep_checkpoint)
