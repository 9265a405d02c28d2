#include "runtime/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "runtime/denormals.h"
#include "runtime/openmp.h"
#include "runtime/thread_pool.h"

namespace polykern {
namespace {

/// Whether the process was forked before this library was loaded, when no handler could see it.
bool loaded_after_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // Linux's PF_FORKNOEXEC.
  std::string line, skipped;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  // The flags are the seventh field after the program's name.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return flags & kForkedWithoutExec;
}

// An OpenMP runtime hangs in a forked child, waiting for threads that were not copied.
bool forked = loaded_after_fork();
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

int threads_from(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting ? std::clamp(std::atoi(setting), 0, 1024) : 0;
}

int usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

ParallelFor parallel_for_of(const Context& context) {
  return context.parallel.run ? context.parallel : default_parallel_for();
}

}  // namespace

ParallelFor default_parallel_for() {
  static const int requested = threads_from("POLYKERN_NUM_THREADS");
  static const int openmp_setting = threads_from("OMP_NUM_THREADS");
  static const int pool_threads = openmp_setting ? openmp_setting : usable_cores();

  ParallelFor parallel = loaded_openmp().value_or(ParallelFor{pool_threads, run_on_pool});
  if (forked) parallel.run = run_on_pool;
  if (requested) parallel.threads = requested;
  return parallel;
}

int threads_for(const Context& context, int64_t work) {
  constexpr int64_t kWorkPerThread = 1 << 15;
  if (work < 2 * kWorkPerThread) return 1;
  return std::clamp<int64_t>(parallel_for_of(context).threads, 1, work / kWorkPerThread);
}

void run_tasks(const Context& context, int threads, int64_t tasks,
               void (*task)(const void*, int64_t), const void* closure) {
  if (threads <= 1 || tasks <= 1) {
    for (int64_t index = 0; index < tasks; ++index) task(closure, index);
    return;
  }
  const ParallelFor parallel = parallel_for_of(context);
  std::atomic<int64_t> next = 0;
  std::atomic<int> joined = 0;
  const uint64_t callers_mode = FloatMode::current();
  auto drain = [&] {
    if (joined++ >= threads) return;
    const FloatMode mode(callers_mode);
    for (int64_t index; (index = next++) < tasks;) task(closure, index);
  };
  // The whole team is asked for, since libgomp ends the threads that a smaller one leaves out.
  parallel.run(
      parallel.threads, [](void* state) { (*static_cast<decltype(drain)*>(state))(); }, &drain);
}

}  // namespace polykern
