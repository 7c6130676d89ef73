"""Shift invariants: which there are, their products, their sums, and the removal of noise."""
