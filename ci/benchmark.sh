source "$(dirname "$0")/environment.sh"
install_groups build benchmark
build_polykern
exec python -m benchmarks "$@"
