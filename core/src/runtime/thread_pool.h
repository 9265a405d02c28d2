#pragma once

namespace polykern {

/// `ParallelFor::run` on a private pool, which starts at first use and again after a fork. A
/// caller who finds the pool busy works alone.
void run_on_pool(int threads, void (*worker)(void*), void* closure);

}  // namespace polykern
