# Your own rows: .npy, .npz, .pt, .h5, .mat, .csv, .csv.gz or .txt, or a folder or glob of them.
kind: file
path: null
key: null # which matrix, if the file holds several
layout: null # rows | columns; needed if the matrix is wider than it is tall
exclude: null # columns to leave out, such as [0,label]
decimal: null # point | comma; needed if text such as 5,800 could be either of two numbers
truth: null # a file of known signals, to log ρ against
truth_key: null # which matrix of that file
