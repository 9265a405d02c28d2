# The core with CMake alone, with no Python module and no GPU back end: its tests, also under
# AddressSanitizer and UBSan, and then the outside projects against the installed package.
source "$(dirname "$0")/environment.sh"
install_groups build

# build_and_test <folder> <CMake's options...>
build_and_test() {
  cmake -S . -B "$@" -G Ninja -DPOLYKERN_CUDA=OFF -DPOLYKERN_HIP=OFF -DPOLYKERN_TESTS=ON
  with_progress cmake --build "$1"
  ctest --test-dir "$1" --output-on-failure
}

# With the flags of the release wheel, whose objects ccache has.
build_and_test build/core -DCMAKE_CXX_FLAGS=-Werror
build_and_test build/sanitized -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS='-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'

# The package must still work after a move.
rm -rf build/installed build/moved
cmake --install build/core --prefix build/installed
mv build/installed build/moved
bash ci/consumers.sh build/moved/lib/cmake/polykern
