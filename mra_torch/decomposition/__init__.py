"""Tensor decompositions on tensorly's PyTorch backend, and signals from them."""

from mra_torch.decomposition.algorithms import cp, jennrich

__all__ = ["cp", "jennrich"]
