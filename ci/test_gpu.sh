# Every test that uses a GPU. It fails if there is none.
source "$(dirname "$0")/environment.sh"
POLYKERN_CUDA=ON prepare_for_tests

python -c 'import polykern, sys; i = polykern._native.info(); sys.exit(0 if i.gpus else i.no_gpu_reason)'
python -m polykern check
OMP_NUM_THREADS=1 python -m pytest -q --device cuda -m "not large" -n auto --maxprocesses 12 \
  --dist worksteal --ignore={tests/frameworks/paddle,tests/integration,tests/reference}
# Each of these needs much of the GPU's memory.
python -m pytest -q --device cuda -m large tests/operators
