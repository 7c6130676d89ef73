# @package _global_
# Signals and weights for several K, and the sample complexity of order 5 beside the default's.
study:
  name: heterogeneous
  classes: [2, 3, 4]
  d: 15
  n: 1000000
  sigmas: [0.2, 0.4, 0.7, 1.0, 1.3, 1.6, 2.0, 2.5, 3.2, 4.0]
  trials: 4
