#include "server/host/workers.h"

#include <hwloc.h>
#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"
#include "common/base/log.h"
#include "common/base/mutex.h"

namespace farstep::server {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

CpuSet NewCpuSet() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

struct Node {
  // Null where there is no choice of node, and so nothing to bind.
  hwloc_obj_t numa = nullptr;
  CpuSet cpus = NewCpuSet();
  int threads = 0;
};

// Null if hwloc cannot read the machine.
Topology LoadTopology() {
  hwloc_topology_t handle = nullptr;
  if (hwloc_topology_init(&handle) != 0) return {nullptr, hwloc_topology_destroy};
  Topology topology(handle, hwloc_topology_destroy);
  // Discovery would otherwise walk the calling thread over CPUs outside its affinity mask.
  hwloc_topology_set_flags(handle, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(handle) != 0) topology.reset();
  return topology;
}

// The nodes with a CPU in the affinity mask; none on a machine without NUMA.
std::vector<Node> UsableNodes(hwloc_topology_t topology) {
  std::vector<Node> nodes;
  if (topology == nullptr) return nodes;
  const int count = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE);
  if (count < 2) return nodes;
  const CpuSet unclaimed = NewCpuSet();
  if (hwloc_get_cpubind(topology, unclaimed.get(), HWLOC_CPUBIND_THREAD) != 0) {
    hwloc_bitmap_fill(unclaimed.get());
  }
  for (int i = 0; i < count; ++i) {
    Node node{.numa = hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, i)};
    hwloc_bitmap_and(node.cpus.get(), node.numa->cpuset, unclaimed.get());
    // HBM and CXL nodes list the same CPUs as the ordinary node beside them.
    hwloc_bitmap_andnot(unclaimed.get(), unclaimed.get(), node.cpus.get());
    if (hwloc_bitmap_weight(node.cpus.get()) > 0) nodes.push_back(std::move(node));
  }
  return nodes;
}

std::vector<Node> Spread(int threads, std::vector<Node> nodes) {
  if (nodes.empty()) {
    nodes.push_back({.threads = threads});
    return nodes;
  }
  // Counting half of the next thread rounds each node's share to the nearest whole number.
  const auto load = [](const Node& node) {
    return (node.threads + 0.5) / hwloc_bitmap_weight(node.cpus.get());
  };
  const auto lighter = [&](const Node& a, const Node& b) { return load(a) < load(b); };
  for (int i = 0; i < threads; ++i)
    ++std::min_element(nodes.begin(), nodes.end(), lighter)->threads;
  std::erase_if(nodes, [](const Node& node) { return node.threads == 0; });
  return nodes;
}

// Containers often forbid binding. That costs some speed and nothing else.
void LogRefusal(const char* what, const Node& node) {
  LogInfo("cannot bind {} to NUMA node {}: {}", what, node.numa->os_index,
          std::generic_category().message(errno));
}

struct Batch {
  std::function<void(size_t)> task;
  size_t count = 0;
  size_t started = 0;
};

}  // namespace

struct Workers::Impl {
  explicit Impl(int count)
      : nodes(Spread(count, UsableNodes(topology.get()))),
        queues(nodes.size()),
        queued(nodes.size()) {}

  void Work(size_t node) {
    pthread_setname_np(pthread_self(), "farstep-worker");
    const Node& home = nodes[node];
    if (home.numa != nullptr &&
        hwloc_set_cpubind(topology.get(), home.cpus.get(), HWLOC_CPUBIND_THREAD) != 0) {
      LogRefusal("a thread", home);
    }
    while (RunNextTask(node)) {
      MutexLock lock(mutex);
      if (--unfinished == 0) idle.NotifyAll();
    }
  }

  // Waits for a task and runs it. False once the pool is stopping.
  bool RunNextTask(size_t node) ABSL_LOCKS_EXCLUDED(mutex) {
    // Shared by a batch's running tasks, so that the last to return destroys it, outside the lock.
    std::shared_ptr<Batch> batch;
    size_t index = 0;
    {
      MutexLock lock(mutex);
      auto& queue = queues[node];
      while (queue.empty() && !stopping) queued[node].Wait(mutex);
      if (stopping) return false;
      batch = std::move(queue.front());
      queue.pop_front();
      index = batch->started++;
      if (batch->started < batch->count) queue.push_back(batch);
    }
    batch->task(index);
    return true;
  }

  void Stop() {
    {
      MutexLock lock(mutex);
      // No pool stops before all are idle, because a task may queue more on another node.
      while (unfinished > 0) idle.Wait(mutex);
      stopping = true;
    }
    for (CondVar& waiting : queued) waiting.NotifyAll();
    for (std::thread& thread : threads) thread.join();
  }

  const Topology topology = LoadTopology();
  const std::vector<Node> nodes;
  std::vector<std::thread> threads;

  // One lock serves every node: a task is a whole chunk's work, so it is seldom contended.
  Mutex mutex;
  std::vector<std::deque<std::shared_ptr<Batch>>> queues ABSL_GUARDED_BY(mutex);
  size_t unfinished ABSL_GUARDED_BY(mutex) = 0;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
  std::vector<CondVar> queued;
  CondVar idle;
};

Workers::Workers(int threads) : impl_(std::make_unique<Impl>(std::max(threads, 1))) {
  // If a thread cannot be started, the destructor does not run.
  absl::Cleanup stop = [this] { impl_->Stop(); };
  for (size_t node = 0; node < impl_->nodes.size(); ++node) {
    for (int i = 0; i < impl_->nodes[node].threads; ++i) {
      impl_->threads.emplace_back(&Impl::Work, impl_.get(), node);
    }
  }
  std::move(stop).Cancel();
}

Workers::~Workers() { impl_->Stop(); }

int Workers::threads() const { return static_cast<int>(impl_->threads.size()); }

int Workers::nodes() const { return static_cast<int>(impl_->nodes.size()); }

int Workers::ThreadsOn(int node) const { return impl_->nodes[node].threads; }

void Workers::Prefer(int node, std::span<std::byte> memory) const {
  const Node& home = impl_->nodes[node];
  if (home.numa == nullptr || memory.empty()) return;
  // Without HWLOC_MEMBIND_STRICT a full node spills to the others instead of waking the OOM killer.
  if (hwloc_set_area_membind(impl_->topology.get(), memory.data(), memory.size(),
                             home.numa->nodeset, HWLOC_MEMBIND_BIND,
                             HWLOC_MEMBIND_BYNODESET) != 0) {
    LogRefusal("memory", home);
  }
}

void Workers::Run(int node, size_t count, std::function<void(size_t)> task) {
  if (count == 0) return;
  auto batch = std::make_shared<Batch>(Batch{.task = std::move(task), .count = count});
  MutexLock lock(impl_->mutex);
  impl_->queues[node].push_back(std::move(batch));
  impl_->unfinished += count;
  const size_t wanted = std::min<size_t>(count, ThreadsOn(node));
  for (size_t i = 0; i < wanted; ++i) impl_->queued[node].NotifyOne();
}

}  // namespace farstep::server
