# @package _global_
# Error against SNR for every method, with the known-shift error and the Cramér–Rao bound,
# and for the default on rows whose shifts are not uniform.
study:
  name: sample_complexity
  d: 9
  n: 1000000
  sigmas: [0.1, 0.2, 0.4, 0.8, 1.3, 2.0, 3.0, 4.2, 6.0, 8.5]
  trials: 10
  slow_trials: 1 # for synchronize, and for em, which is stopped after 400 passes
