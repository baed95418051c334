"""The parts of benchmark.py and benchmark_suite.py."""
