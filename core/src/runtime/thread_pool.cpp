#include "runtime/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace polykern {
namespace {

class ThreadPool {
 public:
  void run(int threads, void (*worker)(void*), void* closure) {
    const std::unique_lock turn(in_use_, std::try_to_lock);
    if (!turn) return worker(closure);
    grow(threads - 1);
    {
      const std::lock_guard lock(mutex_);
      worker_ = worker;
      closure_ = closure;
      open_places_ = threads - 1;
    }
    job_posted_.notify_all();
    worker(closure);

    // Helpers that have not woken by now would find nothing left to do.
    std::unique_lock lock(mutex_);
    open_places_ = 0;
    job_done_.wait(lock, [this] { return working_ == 0; });
  }

 private:
  void grow(int helpers) {
    try {
      for (; helpers_ < helpers; ++helpers_) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {
      // At the system's thread limit, the threads we have do the same work.
    }
  }

  [[noreturn]] void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_posted_.wait(lock, [this] { return open_places_ > 0; });
      --open_places_;
      ++working_;
      lock.unlock();
      worker_(closure_);
      lock.lock();
      open_places_ = 0;
      if (--working_ == 0) job_done_.notify_one();
    }
  }

  std::mutex in_use_, mutex_;
  std::condition_variable job_posted_, job_done_;
  void (*worker_)(void*) = nullptr;
  void* closure_ = nullptr;
  int helpers_ = 0, open_places_ = 0, working_ = 0;
};

// Never destroyed: its threads outlive main, and a forked child's copy may hold locked mutexes.
std::atomic<ThreadPool*> pool = nullptr;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { pool = nullptr; });

}  // namespace

void run_on_pool(int threads, void (*worker)(void*), void* closure) {
  if (!pool) {
    ThreadPool* none = nullptr;
    auto* fresh = new ThreadPool;
    if (!pool.compare_exchange_strong(none, fresh)) delete fresh;
  }
  pool.load()->run(threads, worker, closure);
}

}  // namespace polykern
