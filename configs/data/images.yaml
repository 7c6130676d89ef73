# Your own particle images: .mrcs, .mrc, .star, .cs or .npy, or a folder or glob of stacks.
kind: images
path: null
key: null # which array, if the file holds several
pixel_size: null # in Å; null takes the table's or the stack's
truth: null # a stack of known views, to log ρ against
truth_key: null
