"""The parts of tools/bench_decode.py."""
