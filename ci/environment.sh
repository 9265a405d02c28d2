# Sourced by the other scripts: sets up .venv and builds polykern into it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1
# So that ccache shares objects between the folders in build/.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 CXX=${CXX:-c++}

# once <stamp file> <command...>: runs the command again only after the requirements change.
once() {
  local stamp=$1 requirements
  shift
  requirements=$(cat pyproject.toml ci/environment.sh | cksum)
  if [[ ! -f $stamp || $(<"$stamp") != "$requirements" ]]; then
    "$@"
    echo "$requirements" >"$stamp"
  fi
}

create_environment() {
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet 'pip>=25.1'
}

# install_groups <name...>: dependency groups from pyproject.toml.
install_groups() {
  once .venv/.created create_environment
  export PATH="$PWD/.venv/bin:$PATH"
  for group in "$@"; do
    echo "== Installing the $group dependencies"
    once ".venv/.group-$group" .venv/bin/python -m pip install --quiet --group "$group"
  done
}

# install_wheel <environment>: POLYKERN_WHEEL, or else the one that build_polykern made.
install_wheel() {
  local wheel=${POLYKERN_WHEEL:-$(echo build/wheel/*.whl)}
  "$1/bin/python" -m pip install --quiet --force-reinstall --no-deps "$wheel"
  "$1/bin/python" -m pip install --quiet "$wheel"
}

# Passes on a build's progress, and all of its output if it fails.
with_progress() {
  local log=build/$(basename "$0" .sh).last.log
  mkdir -p build
  "$@" 2>&1 | tee "$log" | sed -unE 's/^ *(\[[0-9]+\/[0-9]+\]) .*[ /]([^ /]+)$/\1 \2/p' ||
    { cat "$log" && return 1; }
}

# Builds for this machine's GPUs, and without any for the CPU alone. POLYKERN_CUDA and POLYKERN_HIP
# may be set to ON or OFF, and CUDAARCHS to CMake's names for the architectures.
build_polykern() {
  local found cuda=OFF hip=OFF
  found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    sed -nE 's/^([0-9]+)\.([0-9])$/\1\2-real/p' | sed 's/^90-/90a-/' | sort -u | paste -sd';') || true
  [[ -n $found ]] && cuda=AUTO
  [[ -e /dev/kfd ]] && hip=AUTO
  cuda=${POLYKERN_CUDA:-$cuda} hip=${POLYKERN_HIP:-$hip}
  echo "== Building polykern with CUDA $cuda and HIP $hip. On two cores, a first build takes about"
  echo "   2 minutes for the CPU and 5 more for each GPU architecture."
  rm -rf build/wheel
  with_progress .venv/bin/python -m pip wheel -v --no-build-isolation --no-deps \
    --wheel-dir build/wheel . -Ccmake.define.POLYKERN_TESTS=ON \
    -Ccmake.define.POLYKERN_CUDA="$cuda" -Ccmake.define.POLYKERN_HIP="$hip" \
    -Ccmake.define.CMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-${found:-80;90a-real}}"
  install_wheel .venv
}

# find_python <3.x>: prints the path of such a Python, if there is one. PYTHON3x may name it.
find_python() {
  local candidate named=PYTHON${1/./}
  for candidate in "${!named:-}" "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python \
    "$(uv python find "$1" 2>/dev/null || true)"; do
    if [[ $("$candidate" --version 2>/dev/null) == "Python $1".* ]]; then
      echo "$candidate"
      return
    fi
  done
}

# create_oneflow_environment <python 3.10>
create_oneflow_environment() {
  "$1" -m venv .venv-oneflow
  .venv-oneflow/bin/python -m pip install --quiet oneflow==0.9.0 'numpy<2' pytest pytest-xdist tqdm
  # OneFlow's wheel loads these even on a machine without a GPU.
  .venv-oneflow/bin/python -m pip install --quiet --no-deps \
    nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66
}

# pytest_in_parallel <arguments...>: each process has two threads, which sleep when idle.
pytest_in_parallel() {
  OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
    python -m pytest -q -n auto --maxprocesses 12 --dist worksteal "$@"
}

# With POLYKERN_INSTALLED=1 nothing is built or fetched, and the active Python's packages serve.
prepare_for_tests() {
  [[ -n ${POLYKERN_INSTALLED:-} ]] && return
  install_groups build test
  if [[ -n ${POLYKERN_WHEEL:-} ]]; then install_wheel .venv; else build_polykern; fi
}
