"""What the work runs on: devices, cores and memory, threads, processes and compiled kernels."""
