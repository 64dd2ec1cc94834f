#ifndef FARSTEP_CLI_INTERRUPT_H_
#define FARSTEP_CLI_INTERRUPT_H_

#include <atomic>
#include <csignal>

namespace farstep::cli {

// While one lives, SIGINT and SIGTERM are only noted, so that a command can undo what it has begun.
class InterruptCatcher {
 public:
  InterruptCatcher() = default;
  InterruptCatcher(const InterruptCatcher&) = delete;
  InterruptCatcher& operator=(const InterruptCatcher&) = delete;
  ~InterruptCatcher() {
    std::signal(SIGINT, on_interrupt_);
    std::signal(SIGTERM, on_terminate_);
  }

  // By any so far.
  static bool Caught() { return caught_; }

 private:
  static void Note(int) { caught_ = true; }

  static inline std::atomic<bool> caught_ = false;
  const sighandler_t on_interrupt_ = std::signal(SIGINT, Note);
  const sighandler_t on_terminate_ = std::signal(SIGTERM, Note);
};

}  // namespace farstep::cli

#endif  // FARSTEP_CLI_INTERRUPT_H_
