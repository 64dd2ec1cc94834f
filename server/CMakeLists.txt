add_library(farstep_server STATIC
  chunk.cc frame.cc host.cc job.cc job_checkpoint.cc job_move.cc job_step.cc job_update.cc
  kernel_files.cc meeting.cc memory.cc server.cc step_machine.cc store.cc workers.cc
  spill/disk.cc spill/pool.cc spill/ring.cc spill/tier.cc
  transport/doors.cc transport/listener.cc transport/pollers.cc transport/reflection.cc
  transport/shm_door.cc transport/traffic.cc transport/ucx_door.cc)
set_source_files_properties(server.cc PROPERTIES
  COMPILE_DEFINITIONS FARSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(farstep_server
  PUBLIC farstep_checkpoint farstep_common farstep_kernels farstep_ucx
  PRIVATE farstep_grpc_start PkgConfig::grpc PkgConfig::hwloc PkgConfig::uring)
