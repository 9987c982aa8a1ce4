"""Errors, progress, arrays, devices, threads and JIT compilation."""
