# install_from_source.sh <sdist|git> <cuda|cpu>: `pip install`, away from the checkout, with nvcc
# on the path or hidden from it. git installs the last commit, and sdist needs dist/ from wheel.sh.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside"
"${PYTHON:-python3}" -m venv environment

source=git+file://$root
if [[ $1 == sdist ]]; then
  source=$(echo "$root"/dist/*.tar.gz)
fi
back_ends="cpu, cuda"
if [[ $2 == cpu ]]; then
  back_ends=cpu
  while nvcc=$(command -v nvcc); do
    PATH=$(tr : '\n' <<<"$PATH" | grep -vxF "$(dirname "$nvcc")" | paste -sd:)
  done
  unset CUDACXX CUDA_PATH
fi

echo "== Installing $source for the back ends $back_ends"
environment/bin/python -m pip install --quiet --no-cache-dir --disable-pip-version-check "$source"
environment/bin/python -m polykern info | grep -x "back ends *$back_ends"
environment/bin/python -m polykern check >check.txt || { cat check.txt && exit 1; }
