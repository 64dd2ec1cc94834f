#ifndef FARSTEP_SERVER_HOST_WORKERS_H_
#define FARSTEP_SERVER_HOST_WORKERS_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace farstep::server {

// One fixed pool of threads per NUMA node, each bound to its node's share of the affinity mask.
// Thread-safe.
class Workers {
 public:
  // Spreads `threads` over the nodes in proportion to their usable CPUs.
  explicit Workers(int threads);
  // Finishes what is queued.
  ~Workers();

  int threads() const;
  // The nodes that have a thread. They are numbered from zero here, whatever the system calls them.
  int nodes() const;
  int ThreadsOn(int node) const;

  // Asks that the untouched, page-aligned `memory` come from `node` for as long as it has room.
  void Prefer(int node, std::span<std::byte> memory) const;

  // Queues task(0) ... task(count - 1) on the node's threads and returns at once. A batch's tasks
  // start in order. Batches take turns, task by task, so a large job does not hold up a small one.
  // `task` is destroyed, with no lock held, once all its calls have returned.
  void Run(int node, size_t count, std::function<void(size_t)> task);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace farstep::server

#endif  // FARSTEP_SERVER_HOST_WORKERS_H_
