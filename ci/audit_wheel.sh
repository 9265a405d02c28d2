# audit_wheel.sh <wheel>: checks a release wheel's ABI, size, libraries and GPU code.
set -euo pipefail
wheel=$1
files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

fail() {
  echo "$wheel $1" >&2
  exit 1
}

[[ $wheel == *-cp310-abi3-*manylinux* ]] || fail "is not tagged as abi3 and manylinux"
(($(stat -c %s "$wheel") < 100000000)) || fail "is not under 100 MB"

python3 -m zipfile -e "$wheel" "$files"
# Given the wheel, abi3audit would take the linker script for a module.
abi3audit --strict --summary --assume-minimum-abi3 3.10 "$files"/polykern/_native*.so
others=$(find "$files" -name '*.so*' ! -name libpolykern.so -exec readelf -d {} + | grep NEEDED |
  grep -vE '\[(libpolykern|libstdc\+\+|libgcc_s|lib(c|m|dl|rt|pthread)|ld-linux[^.]*)\.so' || true)
[[ -z $others ]] || fail "links more than the system's libraries: $others"

packages=(nanobind apache-tvm-ffi)
if [[ $wheel != *aarch64* ]]; then
  packages+=(nvidia-cutlass)
  library=$(echo "$files"/polykern/lib/libpolykern.so.*)
  code=$(cuobjdump --list-elf "$library" && cuobjdump --list-ptx "$library")
  for target in $(tr ';' ' ' <<<"${CUDAARCHS:-80;90a-real}"); do
    [[ $code == *sm_${target%-real}.cubin* ]] || fail "holds no machine code for $target"
    [[ $target == *-real || $code == *sm_$target.ptx* ]] || fail "holds no PTX for $target"
  done
fi
for package in "${packages[@]}"; do
  compgen -G "$files/polykern/notices/$package/LICENSE*" >/dev/null || fail "lacks $package's notice"
done
echo "$wheel passes its audit."
