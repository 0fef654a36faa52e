"""The parts of tools/benchmarks/bench_decode.py."""
