"""Kernels: Python code that emits vector IR, specialized for constant shapes."""
