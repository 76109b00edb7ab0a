"""Benchmark the native engine against baseline runtimes, interleaved in one process."""
