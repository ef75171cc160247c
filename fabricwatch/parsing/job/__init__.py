"""What a job prints or dumps: NCCL, PyTorch, trainers, launchers and profilers."""
