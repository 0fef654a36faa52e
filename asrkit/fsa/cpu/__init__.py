"""Forward-backward kernels for the CPU, compiled by numba. None checks its arguments: callers do."""
