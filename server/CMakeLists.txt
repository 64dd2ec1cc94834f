add_library(farstep_server STATIC
  host/host.cc host/memory_budget.cc host/procfs.cc host/workers.cc
  job/await.cc job/barrier.cc job/forwarder.cc job/job.cc job/job_fetch.cc job/job_files.cc
  job/job_move.cc job/job_publish.cc job/job_replicas.cc job/job_step.cc job/membership.cc
  job/peers.cc job/publisher.cc job/snapshot_manager.cc job/step_machine.cc job/update_scheduler.cc
  server.cc
  spill/buffer_pool.cc spill/disk.cc spill/io_uring.cc spill/tier.cc spill/weight_copy.cc
  store/chunk.cc store/frame.cc store/published_chunk.cc store/quantized_piece.cc store/store.cc
  store/update_step.cc
  transport/admission_control.cc transport/listener.cc transport/pollers.cc transport/reflection.cc
  transport/shm_listener.cc transport/transport_acceptor.cc transport/ucx_listener.cc)
target_compile_definitions(farstep_server PRIVATE FARSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(farstep_server
  PUBLIC farstep_checkpoint farstep_common farstep_kernels farstep_ucx
  PRIVATE farstep_grpc_start PkgConfig::grpc PkgConfig::hwloc PkgConfig::uring)
compile_by_folder(farstep_server)
