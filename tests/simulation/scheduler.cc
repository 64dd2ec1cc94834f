#include "tests/simulation/scheduler.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <algorithm>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <limits>
#include <map>
#include <optional>
#include <random>
#include <utility>
#include <vector>

// The linker's bounds of this program's own code.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" char __executable_start[], etext[];

namespace farstep::simulation {
namespace {

constexpr size_t kStackBytes = 512 << 10;
constexpr int64_t kSecond = 1'000'000'000;
constexpr int64_t kStart = 1'000'000 * kSecond;
constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
// Of the times that the product lets go of a lock, one in so many lets another thread in.
constexpr uint64_t kPreemptOneIn = 8;

struct Thread {
  ucontext_t context{};
  void* stack = nullptr;
  void* (*run)(void*) = nullptr;
  void* argument = nullptr;
  uint64_t number = 0;
  bool finished = false;
  bool detached = false;
  // While it waits.
  std::multimap<const void*, Thread*>::iterator waiting;
  std::optional<std::multimap<int64_t, Thread*>::iterator> timer;
  bool timed_out = false;
};

class Scheduler {
 public:
  // Libraries take locks before main begins, and after it has ended.
  static Scheduler& Get() {
    static auto* const kScheduler = new Scheduler();
    return *kScheduler;
  }

  void Reseed(uint64_t seed) {
    while (!runnable_.empty()) Yield();
    if (!waiting_.empty()) Die("a thread has outlived its schedule");
    random.seed(seed);
    now = kStart;
    trace = threads_ = 0;
  }

  Thread* Spawn(void* (*run)(void*), void* argument) {
    if (unused_.empty()) {
      unused_.push_back(new Thread());
      unused_.back()->stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    }
    Thread* thread = unused_.back();
    unused_.pop_back();
    *thread = {.stack = thread->stack, .run = run, .argument = argument, .number = ++threads_};
    getcontext(&thread->context);
    thread->context.uc_stack = {.ss_sp = thread->stack, .ss_size = kStackBytes};
    makecontext(
        &thread->context, [] { Get().RunCurrent(); }, 0);
    runnable_.push_back(thread);
    return thread;
  }

  void Join(Thread* thread) {
    while (!thread->finished) Wait(thread, kNever);
    unused_.push_back(thread);
  }

  void Detach(Thread* thread) {
    thread->detached = true;
    if (thread->finished) unused_.push_back(thread);
  }

  // Until Wake is given the key. False if the deadline has come first.
  bool Wait(const void* key, int64_t deadline) {
    Thread* self = current;
    self->timed_out = false;
    self->waiting = waiting_.emplace(key, self);
    if (deadline != kNever) self->timer = timers_.emplace(deadline, self);
    RunAnother();
    return !self->timed_out;
  }

  void Wake(const void* key, int most = std::numeric_limits<int>::max()) {
    for (; most > 0; --most) {
      const auto first = waiting_.lower_bound(key);
      if (first == waiting_.end() || first->first != key) return;
      MakeRunnable(first->second);
    }
  }

  void Yield() {
    runnable_.push_back(current);
    RunAnother();
  }

  void Lock(pthread_mutex_t* mutex) {
    while (!TryLock(mutex)) Wait(mutex, kNever);
  }

  bool TryLock(pthread_mutex_t* mutex) const {
    auto& state = mutex->__data;
    const auto self = static_cast<int>(current->number);
    const bool recursive = (state.__kind & PTHREAD_MUTEX_RECURSIVE) != 0;
    if (state.__count > 0 && !(recursive && state.__owner == self)) return false;
    state.__owner = self;
    ++state.__count;
    return true;
  }

  void Unlock(pthread_mutex_t* mutex) {
    if (--mutex->__data.__count == 0) Wake(mutex);
  }

  int WaitForCondition(pthread_cond_t* condition, pthread_mutex_t* mutex, int64_t deadline) {
    Unlock(mutex);
    const bool woken = Wait(condition, deadline);
    Lock(mutex);
    return woken ? 0 : ETIMEDOUT;
  }

  Thread* current = new Thread();
  std::mt19937_64 random;
  int64_t now = kStart;
  uint64_t trace = 0;

 private:
  [[noreturn]] static void Die(const char* why) {
    std::fprintf(stderr, "%s\n", why);
    std::abort();
  }

  void RunCurrent() {
    Thread* self = current;
    self->run(self->argument);
    self->finished = true;
    Wake(self);
    if (self->detached) unused_.push_back(self);
    RunAnother();
  }

  void MakeRunnable(Thread* thread) {
    waiting_.erase(thread->waiting);
    if (thread->timer) timers_.erase(*std::exchange(thread->timer, std::nullopt));
    runnable_.push_back(thread);
  }

  void RunAnother() {
    if (runnable_.empty()) {
      if (timers_.empty()) Die("deadlock: every thread waits, and none has a deadline");
      now = std::max(now, timers_.begin()->first);
    }
    while (!timers_.empty() && timers_.begin()->first <= now) {
      timers_.begin()->second->timed_out = true;
      MakeRunnable(timers_.begin()->second);
    }
    std::swap(runnable_[random() % runnable_.size()], runnable_.back());
    Thread* previous = std::exchange(current, runnable_.back());
    runnable_.pop_back();
    trace = (trace ^ current->number ^ static_cast<uint64_t>(now)) * 0x100000001B3;
    if (current != previous) swapcontext(&previous->context, &current->context);
  }

  uint64_t threads_ = 0;
  std::vector<Thread*> runnable_;
  std::vector<Thread*> unused_;
  std::multimap<const void*, Thread*> waiting_;
  std::multimap<int64_t, Thread*> timers_;
};

int64_t Nanoseconds(const timespec& time) {
  return time.tv_sec >= kNever / kSecond ? kNever : time.tv_sec * kSecond + time.tv_nsec;
}

// NOLINTNEXTLINE(performance-no-int-to-ptr)
Thread* ThreadOf(pthread_t handle) { return reinterpret_cast<Thread*>(handle); }

}  // namespace

void Reseed(uint64_t seed) { Scheduler::Get().Reseed(seed); }
uint64_t Random(uint64_t bound) { return Scheduler::Get().random() % bound; }
uint64_t Trace() { return Scheduler::Get().trace; }

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

int pthread_create(pthread_t* handle, const pthread_attr_t*, void* (*run)(void*), void* argument) {
  *handle = reinterpret_cast<pthread_t>(Scheduler::Get().Spawn(run, argument));
  return 0;
}
int pthread_join(pthread_t handle, void**) {
  Scheduler::Get().Join(ThreadOf(handle));
  return 0;
}
int pthread_detach(pthread_t handle) {
  Scheduler::Get().Detach(ThreadOf(handle));
  return 0;
}
int pthread_setname_np(pthread_t, const char*) { return 0; }
int sched_yield() {
  Scheduler::Get().Yield();
  return 0;
}

int pthread_mutex_lock(pthread_mutex_t* mutex) {
  Scheduler::Get().Lock(mutex);
  return 0;
}
int pthread_mutex_trylock(pthread_mutex_t* mutex) {
  return Scheduler::Get().TryLock(mutex) ? 0 : EBUSY;
}
int pthread_mutex_unlock(pthread_mutex_t* mutex) {
  Scheduler::Get().Unlock(mutex);
  // A library may be setting up something static, which a second thread would not wait for.
  const auto* caller = static_cast<const char*>(__builtin_return_address(0));
  if (caller >= __executable_start && caller < etext && Random(kPreemptOneIn) == 0) {
    Scheduler::Get().Yield();
  }
  return 0;
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  return Scheduler::Get().WaitForCondition(condition, mutex, kNever);
}
int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t,
                           const timespec* deadline) {
  return Scheduler::Get().WaitForCondition(condition, mutex, Nanoseconds(*deadline));
}
int pthread_cond_signal(pthread_cond_t* condition) {
  Scheduler::Get().Wake(condition, 1);
  return 0;
}
int pthread_cond_broadcast(pthread_cond_t* condition) {
  Scheduler::Get().Wake(condition);
  return 0;
}

// Latches and futures wait this way. Libraries do without any other call that they make through it.
long syscall(long number, ...) {  // NOLINT(google-runtime-int)
  errno = ENOSYS;
  if (number != SYS_futex) return -1;
  va_list arguments;
  va_start(arguments, number);
  const auto* word = va_arg(arguments, const int*);
  const int operation = va_arg(arguments, int) & FUTEX_CMD_MASK;
  const int value = va_arg(arguments, int);
  va_end(arguments);
  if (operation == FUTEX_WAKE) {
    Scheduler::Get().Wake(word, value);
  } else if (*word == value) {
    Scheduler::Get().Wait(word, kNever);
  }
  return 0;
}

// Each look takes a moment, so that a loop on the clock ends.
int clock_gettime(clockid_t, timespec* time) {
  const int64_t now = Scheduler::Get().now += 10;
  *time = {.tv_sec = now / kSecond, .tv_nsec = now % kSecond};
  return 0;
}
int nanosleep(const timespec* duration, timespec*) {
  Scheduler& scheduler = Scheduler::Get();
  scheduler.Wait(nullptr, scheduler.now + Nanoseconds(*duration));
  return 0;
}

// These would only take real time, or differ from one machine to the next.
int fsync(int) { return 0; }
int get_nprocs() { return 2; }
int hwloc_topology_init(void*) { return -1; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace farstep::simulation

// NOLINTBEGIN(bugprone-reserved-identifier,readability-convert-member-functions-to-static)
void std::random_device::_M_init(const std::string&) {}
void std::random_device::_M_fini() {}
unsigned std::random_device::_M_getval() {
  return static_cast<unsigned>(farstep::simulation::Random(uint64_t{1} << 32));
}
// NOLINTEND(bugprone-reserved-identifier,readability-convert-member-functions-to-static)
