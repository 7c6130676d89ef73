# @package _global_
# A signal that the bispectrum determines, and its low-pass version, which it does not.
study:
  name: non_generic
  n: 200000
  sigma: 0.5
  trials: 8
