#include "server/job/update_scheduler.h"

#include <algorithm>

namespace farstep::server {
namespace {

// Small chunks are updated in runs of at least this many elements, to share the cost of waking.
constexpr int64_t kElementsPerTask = kChunkElements / 2;

const StoredChunk& ChunkOf(const std::shared_ptr<StoredChunk>& chunk) { return *chunk; }
const StoredChunk& ChunkOf(const auto& work) { return *work.chunk; }

}  // namespace

void UpdateScheduler::Start() {
  core_.AssumeLocked();
  std::vector<Update> updates;
  const v1::Record& record = *core_.machine.record();
  const auto start = [&](int id, const UpdateStep& step) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (const auto& chunk : core_.tensors[id]->chunks) {
      chunk->updating = true;
      chunk->backup = !core_.Serves(*core_.tensors[id], *chunk);
      chunk->expected.reset();
      if (chunk->frozen) {
        chunk->deferred = step;
      } else {
        updates.push_back({chunk, step});
      }
    }
  };
  const auto& steps = record.progress().tensor_steps();
  std::vector<bool> listed(steps.size());
  for (int i = 0; i < record.tensors_size(); ++i) {
    const auto id = static_cast<int>(record.tensors(i));
    const v1::Group& group = record.groups(static_cast<int>(record.tensor_groups(i)));
    listed[id] = true;
    start(id, {.options = {core_.machine.record(), &group},
               .count = steps[id],
               .key = core_.tensors[id]->rounding_key});
  }
  if (!record.tensors().empty()) {
    const auto options = std::make_shared<v1::Group>();
    options->set_average_decay(record.average_decay());
    for (int id = 0; id < steps.size(); ++id) {
      if (listed[id] || steps[id] == 0 || !core_.tensors[id]->spec.average()) continue;
      start(id, {.options = options, .average_only = true});
    }
  }
  // No pull waits for a backup.
  std::stable_partition(updates.begin(), updates.end(),
                        [](const Update& update) { return !update.chunk->backup; });
  Queue(updates);
}

template <typename Item, typename RunGroup>
void UpdateScheduler::Dispatch(const std::vector<Item>& items, RunGroup run) {
  struct NodeQueue {
    std::vector<std::vector<Item>> tasks;
    int64_t last_task_elements = kElementsPerTask;
  };
  std::vector<NodeQueue> queues(workers_.nodes());
  for (const Item& item : items) {
    NodeQueue& queue = queues[ChunkOf(item).node];
    if (queue.last_task_elements >= kElementsPerTask) {
      queue.tasks.emplace_back();
      queue.last_task_elements = 0;
    }
    queue.tasks.back().push_back(item);
    queue.last_task_elements += ChunkOf(item).data.size();
  }
  for (int node = 0; node < workers_.nodes(); ++node) {
    const size_t count = queues[node].tasks.size();
    if (count == 0) continue;
    workers_.Run(node, count,
                 [run, job = owner_.keep_alive(), tasks = std::move(queues[node].tasks)](size_t i) {
                   run(tasks[i]);
                 });
  }
}

UpdateScheduler::Work UpdateScheduler::Plan(const Update& update) {
  StoredChunk& chunk = *update.chunk;
  chunk.claimed = true;
  if (update.step.average_only) {
    chunk.prepared.reset();
    return {
        .chunk = update.chunk, .write_state = chunk.unwritten, .step = update.step, .update = true};
  }
  Work work{update.chunk, chunk.unwritten, update.step, std::exchange(chunk.code, false),
            chunk.kinds};
  const std::optional<UpdateStep> prepared = std::exchange(chunk.prepared, std::nullopt);
  const bool ready = prepared && prepared->SameAs(update.step);
  if (prepared) (ready ? core_.stats.predicted : core_.stats.mispredicted) += chunk.data.size();
  // Two passes over a spilled page would read it twice, and the disk is slower than either.
  work.publish =
      ready || (chunk.data.layout().early_weights() && !chunk.Spilled() && !chunk.backup);
  work.prepare = work.publish && !ready;
  work.update = !work.publish;
  if (work.publish) ++unpublished_;
  return work;
}

void UpdateScheduler::Queue(const std::vector<Update>& updates) {
  core_.AssumeLocked();
  std::vector<Work> in_memory;
  std::vector<Work> spilled;
  for (const Update& update : updates) {
    if (update.chunk->readers > 0 || update.chunk->claimed) {
      postponed_.push_back(update);
      continue;
    }
    Work work = Plan(update);
    (work.NeedsPage() && work.chunk->Spilled() ? spilled : in_memory).push_back(std::move(work));
  }
  if (!spilled.empty()) ClaimPages(spilled);
  Dispatch(in_memory, [this](const std::vector<Work>& works) { Run(works); });
}

void UpdateScheduler::QueuePostponed() {
  core_.AssumeLocked();
  if (!postponed_.empty()) Queue(std::exchange(postponed_, {}));
}

const Frame::Entry* UpdateScheduler::HurryState(const Frame& frame, bool push) {
  core_.AssumeLocked();
  const std::vector<const Frame::Entry*> waiting = frame.AwaitingState(push);
  if (waiting.empty()) return nullptr;
  Chunks chunks;
  for (const Frame::Entry* entry : waiting) {
    if (entry->chunk->claimed || std::exchange(entry->chunk->hurried, true)) continue;
    chunks.emplace_back(entry->tensor, entry->chunk);
  }
  QueueBetweenCommits(chunks);
  return waiting.front();
}

void UpdateScheduler::Expect(const Frame& frame, const v1::PushRequest& request) {
  core_.AssumeLocked();
  if (request.expected().empty()) return;
  const auto groups =
      std::make_shared<const google::protobuf::RepeatedPtrField<v1::Group>>(request.expected());
  const auto& steps = core_.machine.record()->progress().tensor_steps();
  Chunks chunks;
  for (const auto& [tensor, chunk, piece, wire, field] : frame.entries()) {
    if (wire->expected() == 0 || !chunk->data.layout().early_weights() || chunk->Spilled() ||
        !chunk->data.SeemsComplete()) {
      continue;
    }
    const auto id = static_cast<int>(wire->tensor());
    chunk->expected = {.options = {groups, &groups->Get(static_cast<int>(wire->expected()) - 1)},
                       .count = (id < steps.size() ? steps[id] : 0) + 1,
                       .key = tensor->rounding_key};
    chunks.emplace_back(tensor, chunk);
  }
  QueueBetweenCommits(chunks);
}

std::optional<UpdateScheduler::Work> UpdateScheduler::PlanBetweenCommits(
    const std::shared_ptr<StoredChunk>& chunk) {
  // A job that has moved has lent its memory to its successor.
  if (!core_.ended.ok() || chunk->claimed || !(chunk->unwritten || chunk->expected)) return {};
  Work work{chunk, chunk->unwritten};
  if (chunk->expected) {
    work.step = *std::exchange(chunk->expected, std::nullopt);
    work.code = chunk->code;
    work.kinds = chunk->kinds;
    work.prepare = true;
    ++chunk->readers;  // Of the gradient.
  }
  chunk->claimed = true;
  return work;
}

void UpdateScheduler::QueueBetweenCommits(const Chunks& chunks) {
  // Each is claimed only when its turn comes, so that a more urgent task can take it first.
  Dispatch(chunks, [this](const Chunks& group) {
    std::vector<Work> works;
    {
      const MutexLock lock(core_.mutex);
      for (const auto& chunk : group) {
        if (std::optional<Work> work = PlanBetweenCommits(chunk)) works.push_back(*std::move(work));
      }
    }
    Run(works);
  });
}

void UpdateScheduler::Work::Perform() const {
  if (write_state) chunk->data.WriteState(*write_state);
  if (update && step.average_only) {
    chunk->data.UpdateAverage(step.options->average_decay());
  } else if (update) {
    chunk->data.Update(step, code, kinds);
  }
  if (prepare) chunk->data.PrepareWeights(step, code, kinds);
  if (publish) chunk->data.PublishWeights();
}

void UpdateScheduler::Run(const std::vector<Work>& works) {
  if (cancelled_) return;
  std::vector<const Work*> done;
  for (const Work& work : works) {
    if (!work.NeedsPage()) {
      work.Perform();
      done.push_back(&work);
    } else if (work.chunk->page->pool.TryHold(*work.chunk->page)) {
      RunHeld(work);
    } else {
      ClaimPages({work});
    }
  }
  if (!done.empty()) Finish(done);
}

void UpdateScheduler::ClaimPages(const std::vector<Work>& works) {
  std::vector<Claim> claims;
  claims.reserve(works.size());
  for (const Work& work : works) {
    // Each is a batch of its own, so it overtakes the chunks in memory and the disk stays busy.
    const auto run = [this, job = owner_.keep_alive(), work] {
      workers_.Run(work.chunk->node, 1, [this, job, work](size_t) { RunHeld(work); });
    };
    claims.push_back({work.chunk->page, work.access(), run, &cancelled_});
  }
  works.front().chunk->page->pool.Request(std::move(claims));
}

void UpdateScheduler::RunHeld(const Work& work) {
  StoredChunk& chunk = *work.chunk;
  BufferPool& pool = chunk.page->pool;
  if (cancelled_) return pool.Release(chunk.page);
  const absl::Status status = pool.Finish(chunk.page, work.access(), [&](std::byte* state) {
    chunk.data.PlaceState(state);
    work.Perform();
  });
  if (!status.ok()) return owner_.page_failed(status);
  Finish({&work});
}

void UpdateScheduler::Finish(const std::vector<const Work*>& works) {
  const MutexLock lock(core_.mutex);
  Chunks expecting;
  bool committed = false;
  bool awaited = false;
  for (const Work* work : works) {
    StoredChunk& chunk = *work->chunk;
    chunk.claimed = chunk.hurried = false;
    chunk.unwritten.reset();
    if (work->update || work->publish) {
      chunk.updating = false;
      committed = true;
    } else {
      if (work->prepare) {
        chunk.prepared = work->step;
        --chunk.readers;
      }
      if (chunk.expected) expecting.push_back(work->chunk);
      awaited |= chunk.updating;
    }
    if (work->publish) {
      chunk.unwritten = work->step;
      published_.push_back(work->chunk);
      --unpublished_;
    }
  }
  if (committed) core_.stats.update.Mark();
  if (awaited) QueuePostponed();
  if (!expecting.empty()) QueueBetweenCommits(expecting);
  if (unpublished_ == 0 && !published_.empty()) {
    // Backward brings the last of them first. If its pushes must wait for their state, that is the
    // order. Otherwise those are left longest: state that is written just before expected weights
    // are prepared is read from memory once for both.
    if (std::ranges::any_of(published_, [](const auto& chunk) {
          return !chunk->updating && chunk->data.KeepsSum();
        })) {
      std::ranges::reverse(published_);
    }
    QueueBetweenCommits(std::exchange(published_, {}));
  }
  core_.changed.NotifyAll();
}

}  // namespace farstep::server
