source "$(dirname "$0")/environment.sh"

report_missing_oneflow() {
  printf '\n%s\n%s\n%s\n\n' "!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!" \
    "ONEFLOW WAS SKIPPED: it needs Python 3.10. Set PYTHON310 to one's path." \
    "!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!!" >&2
}

python310=$(find_python 3.10)
if [[ -z $python310 && -n ${CI:-} ]]; then
  report_missing_oneflow
  exit 1
fi

prepare_for_tests
if [[ -z ${POLYKERN_WHEEL:-}${POLYKERN_INSTALLED:-} ]]; then
  ctest --test-dir build/cmake --output-on-failure
fi
if [[ -n $python310 ]]; then
  echo "== Installing OneFlow"
  once .venv-oneflow/.created create_oneflow_environment "$python310"
  install_wheel .venv-oneflow
  export ONEFLOW_PYTHON=$PWD/.venv-oneflow/bin/python
fi

export POLYKERN_CACHE_DIR=$PWD/build/adapters
# One framework a process.
pytest_in_parallel --ignore tests/frameworks/paddle
pytest_in_parallel tests/frameworks/paddle
if [[ -n $python310 ]]; then
  PATH=${ONEFLOW_PYTHON%/*}:$PATH pytest_in_parallel tests/frameworks/{oneflow,arrays}
else
  report_missing_oneflow
fi
