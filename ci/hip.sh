# hip.sh [build|test]: compiles and links the HIP back end with Debian's packages, and runs its
# kernels on the emulator. Clang compiles the host code too, which no other build tests.
source "$(dirname "$0")/environment.sh"
install_groups build

if [[ ${1:-} != test ]]; then
  cmake -S . -B build/hip -G Ninja -DPOLYKERN_HIP=ON -DPOLYKERN_EMULATOR=ON -DPOLYKERN_TESTS=ON \
    -DSKBUILD=ON -DPython_EXECUTABLE="$(command -v python)" \
    -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" \
    -DCMAKE_CXX_COMPILER=clang++-15 -DCMAKE_HIP_COMPILER=clang++-15 \
    -DCMAKE_HIP_FLAGS='--rocm-path=/usr --rocm-device-lib-path=/usr/lib/x86_64-linux-gnu/amdgcn/bitcode'
  with_progress cmake --build build/hip
fi
[[ ${1:-} == build ]] && exit

install_groups test
ctest --test-dir build/hip --output-on-failure
python -m pip install --quiet nanobind-backend

# with_module <folder> <command...>: runs with the package around that folder's _native.
with_module() {
  cp -r python/polykern "$1"
  cp "$1"/_native*.so "$1/polykern"
  PYTHONPATH=$PWD/$1 "${@:2}"
}

with_module build/hip/bindings python -m polykern info | grep -x 'back ends *cpu, hip'
for target in gfx90a gfx1030; do
  echo "== Emulating $target"
  with_module build/hip/tests/emulator/$target pytest_in_parallel tests/emulator
done
