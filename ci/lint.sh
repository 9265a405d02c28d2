source "$(dirname "$0")/environment.sh"
install_groups lint
ruff check .
ruff format --check .
mypy
find core bindings native tests examples \( -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) -print0 |
  xargs -0 clang-format --dry-run --Werror
python ci/check_layering.py
python ci/api_reference.py --check
if command -v actionlint >/dev/null || [[ -n ${CI:-} ]]; then
  actionlint .github/workflows/*.yml
fi
