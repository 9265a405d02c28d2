# cuda_toolkit.sh <folder>: puts nvcc and the CUDA runtime from PyPI in <folder>/nvidia/cu13.
set -euo pipefail
python3 -m pip install --quiet --upgrade --target "$1" \
  'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*' 'nvidia-cuda-cuobjdump==13.2.*'
# CMake looks for the names that a system-wide toolkit has.
ln -sfn lib "$1/nvidia/cu13/lib64"
ln -sf libcudart.so.13 "$1/nvidia/cu13/lib/libcudart.so"
