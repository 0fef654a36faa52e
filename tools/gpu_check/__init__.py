"""The parts of tools/gpu_check.sh. `__main__` lists them, and `running` gives each a process."""
