# @package _global_
# Two signals with equal mean and power spectrum, whose divergence falls as σ⁻⁶.
study:
  name: lower_bound
  d: 11
  n: 200000 # Monte Carlo draws per noise level
  sigmas: [0.1, 0.18, 0.3, 0.55, 1, 1.8, 3, 5.5, 10, 18]
  phase: 0.5 # by which the two differ at frequency 1
