"""The one pass over the rows, and the optimisers that are built on it."""
