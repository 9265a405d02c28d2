#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "expect.h"
#include "runtime/parallel.h"
#include "runtime/thread_pool.h"

using namespace polykern;

namespace {

const Context context{.parallel = {4, run_on_pool}};

void every_task_runs_once() {
  for (int tasks = 0; tasks < 300; ++tasks) {
    std::vector<int> runs(tasks);
    parallel_for(context, 4, tasks, [&](int64_t task) { ++runs[task]; });
    EXPECT(std::ranges::count(runs, 1) == tasks);
  }
}

// Hangs, until the test's time limit, unless four threads really run at once.
void tasks_run_side_by_side() {
  std::atomic<int> arrived = 0;
  parallel_for(context, 4, 4, [&](int64_t) {
    for (++arrived; arrived < 4;) std::this_thread::yield();
  });
  EXPECT(arrived == 4);
}

}  // namespace

int main() {
  tasks_run_side_by_side();
  std::thread rival(every_task_runs_once);
  every_task_runs_once();
  rival.join();

#ifndef POLYKERN_UNDER_QEMU  // It aborts when a forked child starts a thread.
  if (fork() == 0) {
    tasks_run_side_by_side();
    _exit(0);
  }
  int status = -1;
  ::wait(&status);
  EXPECT(status == 0);
#endif
}
