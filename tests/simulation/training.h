// The job that every schedule trains, and what must hold of it.

#ifndef FARSTEP_TESTS_SIMULATION_TRAINING_H_
#define FARSTEP_TESTS_SIMULATION_TRAINING_H_

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "farstep/job.h"
#include "tests/simulation/network.h"

namespace farstep::simulation {

inline constexpr int kSteps = 14;

// All but the first two leave the result as it is.
struct Script {
  int ranks = 1;
  bool edits = false;
  bool early_weights = false;
  bool publishes = false;
  // It saves a checkpoint and loads it, and moves to these servers.
  std::string save_to;
  std::vector<std::string> move_to;
};

// What all launches of a job's trainers have done.
struct History {
  // Fails with the first thing that must not have happened.
  void Check(bool holds, const std::string& otherwise);

  std::map<int, int> trainers;  // By step: the launch that has been told that it is taken.
  std::map<int64_t, std::string> weights;  // By the job's step count, as bytes.
  std::string state;                       // The masters, moments and counters at the end.
  absl::Status failure;
};

// One launch of all ranks, each on a thread. It resumes the job if there is one.
class Trainers {
 public:
  Trainers(Network& network, int number, const Script& script, const JobOptions& options,
           History& history);
  ~Trainers();

  void Kill();
  bool ended() const { return running_ == 0; }
  // Of the first rank to fail.
  const absl::Status& status() const { return status_; }

 private:
  absl::Status RunRank(const JobOptions& options);

  const int number_;
  const Script script_;
  History& history_;
  std::vector<std::shared_ptr<Process>> processes_;
  std::string join_info_;
  int running_ = 0;
  absl::Status status_;
  std::vector<std::thread> threads_;
};

// Reads the job's versions until its process is dead, and checks each against `expected`. Returns
// how many it has read.
int ReadVersions(Network& network, const std::shared_ptr<Process>& process, const History& expected,
                 History& history);

}  // namespace farstep::simulation

#endif  // FARSTEP_TESTS_SIMULATION_TRAINING_H_
