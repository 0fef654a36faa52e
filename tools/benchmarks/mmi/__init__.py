"""The parts of tools/benchmarks/bench_mmi.py."""
