source "$(dirname "$0")/environment.sh"
install_groups build test
build_polykern
exec python -m benchmarks "$@"
