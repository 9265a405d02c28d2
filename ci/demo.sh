source "$(dirname "$0")/environment.sh"
install_groups build demo
build_polykern
exec python examples/train_rwkv.py "$@"
