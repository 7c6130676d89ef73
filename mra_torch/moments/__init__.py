"""The moment fit: least squares between a mixture's invariants and those of the data."""
