"""The parts of tools/bench_mmi.py."""
