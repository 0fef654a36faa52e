"""The rows of bench_interfaces.py, and their inputs."""
