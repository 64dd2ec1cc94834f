#include "server/job/update_scheduler.h"

namespace farstep::server {
namespace {

// Small chunks are updated in runs of at least this many elements, to share the cost of waking.
constexpr int64_t kElementsPerTask = kChunkElements / 2;

}  // namespace

void UpdateScheduler::Start() {
  core_.AssumeLocked();
  std::vector<Update> updates;
  const v1::Record& record = *core_.machine.record();
  for (int i = 0; i < record.tensors_size(); ++i) {
    const auto id = static_cast<int>(record.tensors(i));
    const v1::Group& group = record.groups(static_cast<int>(record.tensor_groups(i)));
    const UpdateStep step{.rule = UpdateRuleOf(core_.tensors[id]->spec.rule()),
                          .options = {core_.machine.record(), &group},
                          .count = record.progress().tensor_steps(id)};
    for (StoredChunk& chunk : core_.tensors[id]->chunks) {
      chunk.updating = true;
      if (chunk.frozen) {
        chunk.deferred = step;
      } else {
        updates.push_back({{core_.tensors[id], &chunk}, step});
      }
    }
  }
  Queue(updates);
}

void UpdateScheduler::Queue(const std::vector<Update>& updates) {
  core_.AssumeLocked();
  struct NodeQueue {
    std::vector<std::vector<Update>> tasks;
    int64_t last_task_elements = kElementsPerTask;
  };
  std::vector<NodeQueue> queues(workers_.nodes());
  std::vector<Update> spilled;
  for (const Update& update : updates) {
    if (update.chunk->readers > 0) {
      postponed_.push_back(update);
      continue;
    }
    if (update.chunk->Spilled()) {
      spilled.push_back(update);
      continue;
    }
    NodeQueue& queue = queues[update.chunk->node];
    if (queue.last_task_elements >= kElementsPerTask) {
      queue.tasks.emplace_back();
      queue.last_task_elements = 0;
    }
    queue.tasks.back().push_back(update);
    queue.last_task_elements += update.chunk->data.size();
  }
  if (!spilled.empty()) ClaimPages(spilled);
  for (int node = 0; node < workers_.nodes(); ++node) {
    const size_t count = queues[node].tasks.size();
    if (count == 0) continue;
    workers_.Run(node, count,
                 [this, job = owner_.keep_alive(),
                  tasks = std::move(queues[node].tasks)](size_t i) { Run(tasks[i]); });
  }
}

void UpdateScheduler::QueuePostponed() {
  core_.AssumeLocked();
  if (!postponed_.empty()) Queue(std::exchange(postponed_, {}));
}

void UpdateScheduler::Run(const std::vector<Update>& updates) {
  if (cancelled_) return;
  std::vector<StoredChunk*> done;
  for (const Update& update : updates) {
    StoredChunk& chunk = *update.chunk;
    if (chunk.page == nullptr) {
      chunk.data.Update(update.step, std::exchange(chunk.code, false));
      done.push_back(&chunk);
    } else if (chunk.page->pool.TryHold(*chunk.page)) {
      RunHeld(update);
    } else {
      ClaimPages({update});
    }
  }
  if (done.empty()) return;
  const MutexLock lock(core_.mutex);
  for (StoredChunk* chunk : done) chunk->updating = false;
  core_.stats.update.Mark();
  core_.changed.NotifyAll();
}

void UpdateScheduler::ClaimPages(const std::vector<Update>& updates) {
  std::vector<Claim> claims;
  claims.reserve(updates.size());
  for (const Update& update : updates) {
    // Each is a batch of its own, so it overtakes the chunks in memory and the disk stays busy.
    const auto run = [this, job = owner_.keep_alive(), update] {
      workers_.Run(update.chunk->node, 1, [this, job, update](size_t) { RunHeld(update); });
    };
    claims.push_back({update.chunk->page, Access::kChange, run, &cancelled_});
  }
  updates.front().chunk->page->pool.Request(std::move(claims));
}

void UpdateScheduler::RunHeld(const Update& update) {
  StoredChunk& chunk = *update.chunk;
  BufferPool& pool = chunk.page->pool;
  if (cancelled_) return pool.Release(chunk.page);
  const absl::Status status = pool.Finish(chunk.page, Access::kChange, [&](std::byte* state) {
    chunk.data.PlaceState(state);
    chunk.data.Update(update.step, std::exchange(chunk.code, false));
  });
  if (!status.ok()) return owner_.page_failed(status);
  const MutexLock lock(core_.mutex);
  chunk.updating = false;
  core_.stats.update.Mark();
  core_.changed.NotifyAll();
}

}  // namespace farstep::server
