"""Compares operators with their references, for `python -m polykern check` and the tests."""
