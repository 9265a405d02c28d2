# Sourced by the other scripts: sets up .venv and builds polykern into it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1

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

# POLYKERN_CUDA may be ON, OFF or AUTO.
build_polykern() {
  echo "== Building polykern (the first build takes a few minutes)"
  rm -rf build/wheel
  .venv/bin/python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel . \
    -Ccmake.define.POLYKERN_TESTS=ON -Ccmake.define.POLYKERN_CUDA="${POLYKERN_CUDA:-AUTO}"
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
  .venv-oneflow/bin/python -m pip install --quiet oneflow==0.9.0 'numpy<2' pytest tqdm
  # OneFlow's wheel loads these even on a machine without a GPU.
  .venv-oneflow/bin/python -m pip install --quiet --no-deps \
    nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66
}

# The tests that reach the kernels through torch, on each device.
WITH_TORCH=(tests/operators tests/models tests/sweep tests/distributed
  tests/frameworks/test_{torch,compat,arrays}.py
  tests/frameworks/test_{fla,flash_attn,int8,spoiled}_drop_ins.py)

# With POLYKERN_INSTALLED=1 nothing is built or fetched, and the active Python's packages serve.
prepare_for_tests() {
  [[ -n ${POLYKERN_INSTALLED:-} ]] && return
  install_groups build test
  if [[ -n ${POLYKERN_WHEEL:-} ]]; then install_wheel .venv; else build_polykern; fi
}
