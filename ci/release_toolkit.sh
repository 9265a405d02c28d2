# release_toolkit.sh <folder>: puts CUDA 12.9 from conda-forge there. PyPI has no nvcc before 13.
set -euo pipefail
[[ -x $1/bin/nvcc ]] || micromamba create --quiet -y -p "$(realpath -m "$1")" -c conda-forge \
  cuda-version=12.9 cuda-nvcc-impl cuda-cudart-static cuda-cuobjdump
