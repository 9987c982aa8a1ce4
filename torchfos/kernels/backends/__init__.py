"""Implementations of the kernel sums, and the choice among them."""
