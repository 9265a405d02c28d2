#include "scheduler.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <cstring>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

namespace emulator {
namespace {

using boost::context::fiber;

constexpr int kTeamSize = 32;
// No multiple of a page, or all the stacks' tops would fall into the same cache sets.
constexpr size_t kStackBytes = (256 << 10) + 448;

enum class State { ready, meeting, at_barrier, ended };

struct Thread {
  fiber own;
  dim3 index;
  int lane;
  State state = State::ready;
  Instruction instruction;
  bool whole_wave;
  uint64_t words[2];
  const Meeting* meeting;
};

struct Team {
  std::span<Thread> threads;
  Meeting meeting;
  /// Set while it waits for the other team.
  const Thread* waiting = nullptr;
};

struct Failure {
  const char* reason;
};

thread_local const char* last_failure;
const char* failure;
Thread* current;
fiber scheduler;

void pause(State state) {
  current->state = state;
  scheduler = std::move(scheduler).resume();
}

void resume(Thread& thread) {
  current = &thread, threadIdx = thread.index, lane = thread.lane;
  thread.own = std::move(thread.own).resume();
  if (failure) throw Failure{failure};
}

/// Lets `team` go on, having met the lanes of `teams`.
void release(Team& team, std::span<Team> teams) {
  Meeting& meeting = team.meeting;
  std::memset(meeting.words, 0xff, sizeof meeting.words);
  meeting.present = 0;
  for (const Team& each : teams) {
    for (const Thread& thread : each.threads) {
      if (thread.state == State::ended) continue;
      meeting.present |= uint64_t{1} << thread.lane;
      std::memcpy(meeting.words[thread.lane], thread.words, sizeof thread.words);
    }
  }
  for (Thread& thread : team.threads) {
    if (thread.state != State::ended) thread.state = State::ready, thread.meeting = &meeting;
  }
  team.waiting = nullptr;
}

/// Until the team has ended, is at the barrier, or waits for the other team.
void run_team(Team& team) {
  while (!team.waiting) {
    const Thread* first = nullptr;
    bool whole_wave = false;
    for (Thread& thread : team.threads) {
      if (thread.state == State::ready) resume(thread);
      if (thread.state == State::ended) continue;
      if (!first) first = &thread;
      if (thread.state != first->state ||
          (thread.state == State::meeting && thread.instruction != first->instruction))
        throw Failure{"a team's lanes wait at different instructions"};
      whole_wave |= thread.whole_wave;
    }
    if (!first || first->state == State::at_barrier) return;
    if (whole_wave) {
      team.waiting = first;
    } else {
      release(team, {&team, 1});
    }
  }
}

void run_wave(std::span<Team> teams) {
  while (true) {
    for (Team& team : teams) run_team(team);
    const Thread *low = teams.front().waiting, *high = teams.back().waiting;
    if (low && high && low->instruction == high->instruction) {
      for (Team& team : teams) release(team, teams);
    } else if (low || high) {
      Team& alone = low ? teams.front() : teams.back();
      release(alone, {&alone, 1});
    } else {
      return;
    }
  }
}

void run_block(const std::function<void()>& kernel) {
  static boost::context::pooled_fixedsize_stack stacks(kStackBytes);
  std::vector<Thread> threads(blockDim.x * blockDim.y);
  std::vector<Team> teams;
  for (uint32_t i = 0; i < threads.size(); ++i) {
    threads[i].index = {i % blockDim.x, i / blockDim.x, 0};
    threads[i].lane = i % kWaveSize;
    threads[i].own = fiber(std::allocator_arg, stacks, [&](fiber&& caller) {
      scheduler = std::move(caller);
      kernel();
      current->state = State::ended;
      return std::move(scheduler);
    });
    if (i % kTeamSize == 0)
      teams.push_back({{&threads[i], std::min<size_t>(kTeamSize, threads.size() - i)}});
  }

  constexpr size_t kTeams = kWaveSize / kTeamSize;
  const size_t waves = (teams.size() + kTeams - 1) / kTeams;
  for (bool waited = true; std::exchange(waited, false);) {
    // Each wave runs as far ahead as it can, in either order, so that a missing barrier shows.
    for (size_t i = 0; i < waves; ++i) {
      const size_t first = (blockIdx.x % 2 ? waves - 1 - i : i) * kTeams;
      run_wave({&teams[first], std::min(kTeams, teams.size() - first)});
    }
    for (Thread& thread : threads) {
      if (thread.state == State::at_barrier) thread.state = State::ready, waited = true;
    }
  }
}

}  // namespace

void run_grid(const std::function<void()>& kernel, dim3 blocks, dim3 threads, size_t shared_bytes) {
  static std::mutex one_grid;
  const std::lock_guard lock(one_grid);
  alignas(1024) static unsigned char shared[2 * kSharedBytes];
  const auto is_poison = [](unsigned char byte) { return byte == 0xff; };
  gridDim = blocks, blockDim = threads, dynamic_shared = shared, failure = nullptr;
  try {
    if (shared_bytes > kSharedBytes) throw Failure{"a block asks for over 64 KB of shared memory"};
    if (threads.x * threads.y > 1024) throw Failure{"a block has over 1024 threads"};
    std::memset(shared, 0xff, sizeof shared);
    for (blockIdx = {0, 0, 0}; blockIdx.x < blocks.x; ++blockIdx.x) {
      std::memset(shared, 0xff, shared_bytes);
      run_block(kernel);
    }
    if (!std::all_of(shared + shared_bytes, std::end(shared), is_poison))
      throw Failure{"a block wrote past its shared memory"};
  } catch (const Failure& thrown) {
    last_failure = thrown.reason;
  }
}

const char* take_failure() { return std::exchange(last_failure, nullptr); }

void fail(const char* reason) {
  failure = reason;
  while (true) pause(State::at_barrier);
}

void wait_for_block() { pause(State::at_barrier); }

const Meeting& meet(Instruction instruction, bool whole_wave, uint64_t first, uint64_t second) {
  current->instruction = instruction, current->whole_wave = whole_wave;
  current->words[0] = first, current->words[1] = second;
  pause(State::meeting);
  return *current->meeting;
}

}  // namespace emulator
