# @package _global_
# 2-D class averages of a simulated particle.
defaults:
  - override /data: particles

data:
  empty: 0.05
