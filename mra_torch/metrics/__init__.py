"""Distances that ignore shifts, rotations and the order of the classes."""
