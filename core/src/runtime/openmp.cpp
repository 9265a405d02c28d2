#include "runtime/openmp.h"

#if defined(__linux__)

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <string>
#include <string_view>

namespace polykern {
namespace {

// Intel's and LLVM's runtimes export GNU's entry point too.
using ParallelRegion = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
using MaxThreads = int (*)();

struct Runtime {
  ParallelRegion parallel_region;
  MaxThreads max_threads;
};

std::atomic<const Runtime*> found = nullptr;

/// The path of the first runtime loaded. Empty if none is, or nothing was loaded since last time.
std::string find_new_runtime() {
  struct Search {
    unsigned long long loads_seen, loads;
    std::string path;
  };
  static std::atomic<unsigned long long> loads_seen = 0;
  Search search{loads_seen, 0, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* state) {
        Search& search = *static_cast<Search*>(state);
        search.loads = library->dlpi_adds;
        if (search.loads == search.loads_seen) return 1;
        const std::string_view path = library->dlpi_name;
        const std::string_view file = path.substr(path.rfind('/') + 1);
        for (const char* prefix : {"libgomp", "libiomp5", "libomp.", "libomp-"}) {
          if (file.starts_with(prefix)) search.path = path;
        }
        return search.path.empty() ? 0 : 1;
      },
      &search);
  loads_seen = search.loads;
  return search.path;
}

const Runtime* runtime() {
  if (const Runtime* known = found) return known;
  const std::string path = find_new_runtime();
  // The handle is never closed, which keeps the functions valid.
  void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return nullptr;
  const Runtime candidate{reinterpret_cast<ParallelRegion>(dlsym(library, "GOMP_parallel")),
                          reinterpret_cast<MaxThreads>(dlsym(library, "omp_get_max_threads"))};
  if (!candidate.parallel_region || !candidate.max_threads) return nullptr;
  static const Runtime kept = candidate;
  return found = &kept;
}

}  // namespace

std::optional<ParallelFor> loaded_openmp() {
  const Runtime* openmp = runtime();
  if (!openmp) return std::nullopt;
  return ParallelFor{openmp->max_threads(), [](int threads, void (*worker)(void*), void* closure) {
                       found.load()->parallel_region(worker, closure, threads, 0);
                     }};
}

}  // namespace polykern

#else

std::optional<polykern::ParallelFor> polykern::loaded_openmp() { return std::nullopt; }

#endif
