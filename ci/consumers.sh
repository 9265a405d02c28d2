# consumers.sh <folder of polykern-config.cmake>: builds and runs the outside C and C++ projects.
package=$(realpath "$1")
source "$(dirname "$0")/environment.sh"
install_groups build release
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cp -r examples/c examples/cpp/* "$outside"

for project in c plain extension; do
  cmake -S "$outside/$project" -B "$outside/$project/build" -G Ninja --log-level=WARNING \
    --no-warn-unused-cli -Dpolykern_DIR="$package" -DPython_EXECUTABLE="$(command -v python)" \
    -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
  cmake --build "$outside/$project/build"
done

"$outside/c/build/kda"
"$outside/plain/build/plain"
cc -std=c99 examples/c/kda.c -o "$outside/by_flags" -I"$package"/../../../include{,/polykern/external} \
  -L"$package/../.." -lpolykern -lm
sed -n '/^```cpp/,/^```$/{/```/!p}' docs/cpp.md |
  c++ -std=c++20 -fsyntax-only -I"$package"/../../../include{,/polykern/external} -x c++ -
PYTHONPATH=$outside/extension/build python tests/consumers/check_extension.py
