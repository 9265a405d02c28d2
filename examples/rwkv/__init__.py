"""The parts of train_rwkv.py."""
