add_library(farstep_server STATIC
  store/chunk.cc store/frame.cc host/host.cc job/job.cc job/job_checkpoint.cc job/job_move.cc job/job_step.cc job/job_update.cc
  host/procfs.cc job/barrier.cc host/memory_budget.cc server.cc job/step_machine.cc store/store.cc host/workers.cc
  spill/disk.cc spill/buffer_pool.cc spill/io_uring.cc spill/tier.cc
  transport/transport_acceptor.cc transport/listener.cc transport/pollers.cc transport/reflection.cc
  transport/shm_listener.cc transport/admission_control.cc transport/ucx_listener.cc)
set_source_files_properties(server.cc PROPERTIES
  COMPILE_DEFINITIONS FARSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(farstep_server
  PUBLIC farstep_checkpoint farstep_common farstep_kernels farstep_ucx
  PRIVATE farstep_grpc_start PkgConfig::grpc PkgConfig::hwloc PkgConfig::uring)
