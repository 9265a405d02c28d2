# wheel.sh [release]: the steps that cibuildwheel takes, on this machine. It leaves an sdist and a
# wheel in dist/. Without `release` it saves time, with the nvcc at hand and two architectures.
source "$(dirname "$0")/environment.sh"
install_groups build release
rm -rf dist build/unrepaired
folder=build/release
if [[ ${1:-} == release ]]; then
  bash ci/release_toolkit.sh build/cuda12
  CUDAARCHS=$(sed -nE 's/.*CUDAARCHS = "([^"]+)".*/\1/p' pyproject.toml)
  export CUDAARCHS PATH=$PWD/build/cuda12/bin:$PATH
  folder=build/release12
fi

echo "== Building the sdist, which must hold every tracked file"
python -m build --sdist --no-isolation --outdir dist . >/dev/null
if comm -23 <(git ls-files | sort) <(tar -tzf dist/*.tar.gz | cut -d/ -f2- | sort) | grep .; then
  echo "The sdist lacks these." >&2
  exit 1
fi

echo "== Building the wheel with CUDA"
with_progress python -m build --wheel --no-isolation --outdir build/unrepaired . \
  -Cbuild-dir=$folder -Ccmake.define.POLYKERN_CUDA=ON -Ccmake.define.CMAKE_CXX_FLAGS=-Werror
auditwheel repair --wheel-dir dist build/unrepaired/*.whl
bash ci/audit_wheel.sh dist/*.whl

for version in 3.10 3.11 3.12 3.13; do
  echo "== Testing the wheel on Python $version"
  interpreter=$(find_python $version)
  if [[ -z $interpreter ]]; then
    echo "Python $version was not found." >&2
    exit 1
  fi
  "$interpreter" -m venv --clear build/bare
  build/bare/bin/python -m pip install --quiet dist/*.whl
  (cd build/bare && bin/python -m polykern info && bin/python -m polykern check >check.txt) ||
    { cat build/bare/check.txt && exit 1; }
done
bash ci/consumers.sh "$(build/bare/bin/python -m polykern --cmake-dir)"
