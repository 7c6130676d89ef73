# Simulated images of a built-in molecule.
kind: particles
size: 65
n: 6000
snr: 0.04 # mean squared pixel over the noise's variance
num_classes: null # true views; null follows weights, then the top-level num_classes, then 6
weights: null
max_offset: 0.0 # in pixels
empty: 0.0 # share of images with no particle
noise_correlation: 0.0
seed: ${seed}
