# @package _global_
# Error against SNR for every method, with the known-shift error and the Cramér–Rao bound.
study:
  name: sample_complexity
  d: 9
  n: 400000
  sigmas: [0.1, 0.2, 0.35, 0.6, 0.9, 1.3, 1.9, 2.7, 3.5, 4.5, 5.6]
  trials: 10
  slow_trials: 2 # for em and synchronize
