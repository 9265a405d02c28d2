# Compares every architecture of the installed transformers before and after accelerate.
source "$(dirname "$0")/environment.sh"
prepare_for_tests

OMP_NUM_THREADS=1 python -m pytest -q -rsf -n auto --dist worksteal --all-architectures tests/sweep "$@"
