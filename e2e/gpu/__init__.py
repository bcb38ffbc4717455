"""Programs that need a real NVIDIA GPU. The tests in tests/gpu run them."""
