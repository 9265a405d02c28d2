# Builds and tests the core with CMake alone: no Python module and no GPU back end.
source "$(dirname "$0")/environment.sh"
install_groups build
cmake -S . -B build/core -G Ninja -DPOLYKERN_CUDA=OFF -DPOLYKERN_TESTS=ON \
  -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
cmake --build build/core
ctest --test-dir build/core --output-on-failure
