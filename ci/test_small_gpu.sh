# On a Hopper card, runs the kernels that A100 and RTX cards would choose: a build without Hopper's
# own instructions, within their limits of shared memory.
source "$(dirname "$0")/environment.sh"
CUDAARCHS=90-real POLYKERN_CUDA=ON prepare_for_tests

for limit in 163 99; do
  echo "== With $limit KB of shared memory"
  POLYKERN_SHARED_KB=$limit OMP_NUM_THREADS=1 python -m pytest -q --device cuda -m "not large" \
    -n auto --maxprocesses 12 --dist worksteal tests/operators
done
