#include "pool.h"

#include <pthread.h>

#include <chrono>

#include "require.h"

namespace forerun {
namespace {

using Clock = std::chrono::steady_clock;

// Gaps within a pass are microseconds, and planning between passes takes up to a millisecond or two.
constexpr auto kWorkerSpin = std::chrono::microseconds(2000);
// A task seldom takes longer, so past this its thread has probably lost its core and could use the caller's.
constexpr auto kCallerSpin = std::chrono::microseconds(300);

template <class Condition>
bool spin_until(const Condition& holds, Clock::duration patience) {
  const auto deadline = Clock::now() + patience;
  do {
    for (int attempt = 0; attempt < 32; ++attempt) {
      if (holds()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (Clock::now() < deadline);
  return false;
}

// How many forks lie between the first process and this one. Unlike getpid, it costs no system call to read.
unsigned forks = 0;

unsigned count_forks() {
  static const int status = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  require(status == 0, "cannot watch for forks");
  return forks;
}

}  // namespace

Pool::Pool(int threads) : threads_(threads), forks_(count_forks()), workers_(new std::vector<std::thread>) {
  require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
  shares_.reset(new Share[threads]);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_->emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

// A forked child has the workers' handles and counters, but not the threads.
bool Pool::has_workers() const { return forks == forks_; }

Pool::~Pool() {
  if (has_workers())
    stop();
  else
    (void)workers_.release();
}

void Pool::stop() {
  stopping_ = true;
  job_ += 2;
  job_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
}

void Pool::run(int count, Call call, const void* closure) {
  if (count <= 1 || threads_ == 1 || !has_workers()) {
    for (int index = 0; index < count; ++index) call(closure, index, 0);
    return;
  }
  call_ = call;
  closure_ = closure;
  for (int thread = 0; thread < threads_; ++thread) {
    shares_[thread].next.store(int(int64_t{count} * thread / threads_), std::memory_order_relaxed);
    shares_[thread].end = int(int64_t{count} * (thread + 1) / threads_);
  }
  ++job_;
  if (sleepers_ > 0) job_.notify_all();
  work(0);
  ++job_;
  if (spin_until([&] { return inside_ == 0; }, kCallerSpin)) return;
  while (const int inside = inside_) inside_.wait(inside);
}

void Pool::work(int thread) {
  for (int offset = 0; offset < threads_; ++offset) {
    Share& share = shares_[(thread + offset) % threads_];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index < share.end) call_(closure_, index, thread);
    }
  }
}

void Pool::serve(int thread) {
  uint32_t seen = 0;
  while (!stopping_) {
    if (!spin_until([&] { return job_ != seen; }, kWorkerSpin)) {
      ++sleepers_;
      job_.wait(seen);
      --sleepers_;
    }
    seen = job_;
    if (seen % 2 == 0) continue;
    // Entering before the second look means that the caller either sees this thread or has closed the job.
    ++inside_;
    if (job_ == seen) work(thread);
    if (--inside_ == 0) inside_.notify_one();
  }
}

}  // namespace forerun
