"""Look at a machine: its GPUs, its Pythons and its CUDA toolkits."""
