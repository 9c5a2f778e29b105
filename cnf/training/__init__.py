"""The training loop, with its schedule, optimisers and processes. It writes no files."""
