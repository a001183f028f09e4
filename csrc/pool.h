// A thread pool for many short jobs in a row.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "arena.h"

namespace forerun {

// Each thread starts on its own run of tasks, so that it streams through memory, and then takes from the others'.
// The caller waits only for threads that are inside the job, so one that the system has not scheduled costs nothing.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Calls task(index, thread) for each index below `count`. The task must not throw. Hold `turn` meanwhile.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, [](const void* closure, int index, int thread) { (*(const Task*)closure)(index, thread); }, &task);
  }

  std::mutex turn;
  // One pass runs at a time, so all the graphs on a pool share these. They go with `turn`.
  Scratch activations;
  Scratch expert_rows;  // the outputs of a grouped product
  Scratch scratch;      // free for each op to overwrite

 private:
  using Call = void (*)(const void*, int, int);

  // Two cache lines apart, since processors fetch lines in pairs.
  struct alignas(128) Share {
    std::atomic<int> next;
    int end;
  };

  void run(int count, Call call, const void* closure);
  void work(int thread);
  void serve(int thread);
  void stop();
  bool has_workers() const;

  const int threads_;
  const unsigned forks_;  // as counted when the workers started
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  alignas(128) std::atomic<uint32_t> job_{0};  // odd while a job is open
  Call call_ = nullptr;
  const void* closure_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> inside_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace forerun
