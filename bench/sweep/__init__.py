"""Random legal calls, each timed beside plain PyTorch and beside the nearest tuned case."""
