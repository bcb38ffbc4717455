"""Checks that need a real NVIDIA GPU. Run them with `make gpu-test`."""
