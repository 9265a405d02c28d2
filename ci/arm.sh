# Cross-compiles the core for aarch64 with Debian's packages, and runs its tests under qemu-user.
source "$(dirname "$0")/environment.sh"
install_groups build

cmake -S . -B build/arm -G Ninja -DPOLYKERN_CUDA=OFF -DPOLYKERN_HIP=OFF -DPOLYKERN_TESTS=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS=-Werror \
  -DCMAKE_CROSSCOMPILING_EMULATOR='qemu-aarch64;-L;/usr/aarch64-linux-gnu'
with_progress cmake --build build/arm
ctest --test-dir build/arm --output-on-failure
