// The update that a commit starts. No worker ever waits: for a snapshot, a pull or the disk.

#include <utility>

#include "server/job/job.h"

namespace farstep::server {
namespace {

// Small chunks are updated in runs of at least this many elements, to share the cost of waking.
constexpr int64_t kElementsPerTask = kChunkElements / 2;

}  // namespace

void Job::StartUpdates() {
  std::vector<Update> updates;
  const v1::Record& record = *machine_.record();
  for (int i = 0; i < record.tensors_size(); ++i) {
    const auto id = static_cast<int>(record.tensors(i));
    const v1::Group& group = record.groups(static_cast<int>(record.tensor_groups(i)));
    const UpdateStep step{.rule = UpdateRuleOf(tensors_[id]->spec.rule()),
                          .options = {machine_.record(), &group},
                          .count = record.progress().tensor_steps(id)};
    for (StoredChunk& chunk : tensors_[id]->chunks) {
      chunk.updating = true;
      if (chunk.frozen) {
        chunk.deferred = step;
      } else {
        updates.push_back({{tensors_[id], &chunk}, step});
      }
    }
  }
  QueueUpdates(updates);
}

void Job::QueueUpdates(const std::vector<Update>& updates) {
  struct Queue {
    std::vector<std::vector<Update>> tasks;
    int64_t last_task_elements = kElementsPerTask;
  };
  std::vector<Queue> queues(workers_.nodes());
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
    Queue& queue = queues[update.chunk->node];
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
                 [job = shared_from_this(), tasks = std::move(queues[node].tasks)](size_t i) {
                   job->RunUpdates(tasks[i]);
                 });
  }
}

void Job::RunUpdates(const std::vector<Update>& updates) {
  if (over_) return;
  std::vector<StoredChunk*> done;
  for (const Update& update : updates) {
    StoredChunk& chunk = *update.chunk;
    if (chunk.page == nullptr) {
      chunk.data.Update(update.step, std::exchange(chunk.code, false));
      done.push_back(&chunk);
    } else if (chunk.page->pool.TryHold(*chunk.page)) {
      RunHeldUpdate(update);
    } else {
      ClaimPages({update});
    }
  }
  if (done.empty()) return;
  const MutexLock lock(mutex_);
  for (StoredChunk* chunk : done) chunk->updating = false;
  stats_.update.Mark();
  chunks_changed_.NotifyAll();
}

void Job::ClaimPages(const std::vector<Update>& updates) {
  std::vector<Claim> claims;
  claims.reserve(updates.size());
  for (const Update& update : updates) {
    // Each is a batch of its own, so it overtakes the chunks in memory and the disk stays busy.
    const auto run = [job = shared_from_this(), update] {
      job->workers_.Run(update.chunk->node, 1,
                        [job, update](size_t) { job->RunHeldUpdate(update); });
    };
    claims.push_back({update.chunk->page, Access::kChange, run, &over_});
  }
  storage_.tier->pool().Request(std::move(claims));
}

void Job::RunHeldUpdate(const Update& update) {
  StoredChunk& chunk = *update.chunk;
  BufferPool& pool = chunk.page->pool;
  if (over_) return pool.Release(chunk.page);
  const absl::Status status = pool.Finish(chunk.page, Access::kChange, [&](std::byte* state) {
    chunk.data.PlaceState(state);
    chunk.data.Update(update.step, std::exchange(chunk.code, false));
  });
  if (!status.ok()) return Lose(status).IgnoreError();
  const MutexLock lock(mutex_);
  chunk.updating = false;
  stats_.update.Mark();
  chunks_changed_.NotifyAll();
}

}  // namespace farstep::server
