#include "runtime/faults.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <new>

#include "polykern/error.h"
#include "runtime/device.h"
#include "runtime/text.h"

namespace polykern {
namespace {

constexpr int kMostDevices = 256;

const char* operator_names[256];
std::atomic<int> operators = 0;

/// One word for each device, which has it in a page of its own.
struct Mailbox {
  std::atomic<uint64_t*> host, device;
};
Mailbox mailboxes[kMostDevices];
std::atomic<int> devices = 0;

// A forked child must leave its parent's faults for the parent.
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { devices = 0; });

const char* rule_of(Fault fault) {
  switch (fault) {
    case Fault::cu_seqlens:
      return "cu_seqlens must start at 0, never fall and stay within the tokens";
    case Fault::cu_seqlens_q:
      return "cu_seqlens_q must start at 0, never fall and stay within the tokens";
    case Fault::cu_seqlens_k:
      return "cu_seqlens_k must start at 0, never fall and stay within the tokens";
    case Fault::valid:
      return "valid must hold 0 <= first <= end <= the row's length";
    case Fault::positions:
      return "positions must lie within the rows of cos";
    case Fault::cache_seqlens:
      return "cache_seqlens must be at least 0 and leave room in the cache for the new tokens";
    case Fault::page:
      return "block_table must name one of the cache's pages";
    case Fault::paged_length:
      return "cu_seqlens_k must give no sequence more keys than its pages hold";
    case Fault::shared_slot:
      return "block_table must not make two new tokens share a slot of a page";
    case Fault::state_index:
      return "state_indices must be -1 or one of the rows of state";
    case Fault::shared_state:
      return "state_indices must be distinct";
    case Fault::draft_index:
      return "draft_indices must be -1 or one of the rows of state";
    case Fault::shared_draft:
      return "draft_indices must be distinct, and none of state_indices";
    case Fault::log_gate:
      return "g must be at most 0 when gate is 'log'";
    case Fault::expert:
      return "experts must hold -1 or one of the experts";
    case Fault::row:
      return "rows must hold -1 or one of the rows of y";
    case Fault::shared_row:
      return "rows must be distinct for a gradient";
    case Fault::offsets:
      return "offsets must start at 0, never fall and stay within the rows of x";
    case Fault::label:
      return "labels must hold ignore_index or one of the classes";
  }
  return "an argument must be valid";
}

std::string describe(uint64_t word) {
  const auto fault = Fault(word >> Faults::kValueBits);
  const int64_t value = (word & ((uint64_t{1} << Faults::kValueBits) - 1)) - Faults::kLargestValue;
  const std::string got = fault == Fault::log_gate ? concat(std::bit_cast<float>(int32_t(value)))
                          : std::abs(value) == Faults::kLargestValue ? concat(value, " or beyond")
                                                                     : concat(value);
  return concat(operator_names[word >> Faults::kValueBits >> Faults::kFaultBits], ": ",
                rule_of(fault), ", got ", got,
                ". The GPU found this in an earlier call, whose results are wrong.");
}

}  // namespace

uint64_t Faults::enrol(const char* operator_name) {
  const int number = ++operators;
  operator_names[number] = operator_name;
  return number;
}

volatile uint64_t* Faults::word_on(int device) {
  if (device >= kMostDevices) throw DeviceError(concat("GPU ", device, " has too high a number"));
  Mailbox& mailbox = mailboxes[device];
  if (uint64_t* known = mailbox.device) return known;

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (mailbox.device) return mailbox.device;
  // Our own shared page stays readable after a device reset, and stays pinned across a fork.
  const size_t bytes = sysconf(_SC_PAGESIZE);
  void* page = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  mailbox.host = static_cast<uint64_t*>(page);
  devices = greater(devices.load(), device + 1);
  return mailbox.device = static_cast<uint64_t*>(gpu::map_host_memory(page, bytes));
}

void raise_gpu_errors() {
  for (int device = 0; device < devices; ++device) {
    uint64_t* word = mailboxes[device].host;
    if (!word || !__atomic_load_n(word, __ATOMIC_RELAXED)) continue;
    if (const uint64_t taken = __atomic_exchange_n(word, 0, __ATOMIC_RELAXED))
      throw ValueError(describe(taken));
  }
}

}  // namespace polykern
