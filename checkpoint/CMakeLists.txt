add_library(farstep_checkpoint STATIC
  files.cc locks.cc manifest.cc owner.cc safetensors.cc series.cc shard.cc)
target_link_libraries(farstep_checkpoint
  PUBLIC farstep_common PRIVATE nlohmann_json::nlohmann_json PkgConfig::xxhash)
compile_by_folder(farstep_checkpoint)
