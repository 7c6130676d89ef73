# @package _global_
# The error tables of Boumal et al. (two classes) and Bendory et al. (window), beside ours.
study:
  name: published
  two_class_n: 1000000
  two_class_trials: 6
  window_n: 10000
  window_trials: 20
