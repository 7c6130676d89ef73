"""Checks of a fit. Each gives the errors ``(K, M, C, F)`` that what it has seen may amount to."""
