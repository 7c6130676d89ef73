# Rows drawn from the model, streamed so that any n fits.
kind: simulated
d: 16
n: 20000
sigma: 0.7
channels: null
num_classes: null # true classes; null follows weights, then the top-level num_classes, then 3
weights: null # null: 0.5, 0.3, 0.2 if the number of classes is not given either, else equal
signals: gaussian # gaussian | smooth | window
seed: ${seed}

# Departures from the textbook model.
fractional: false # shifts are real numbers
shift_spread: null # shifts are normal with this deviation, in samples
noise_correlation: 0.0 # between neighbouring samples
noise_spread: 1.0 # the noisiest row's level over the quietest's
junk: 0.0 # share of rows that are noise at 60 times the scale
dead: 0.0 # share of rows that are constant
missing: 0.0 # share of rows with a NaN
centred: false # each row's mean is removed
baseline: 0.0 # deviation of a constant added to each row
units: 1.0 # factor on everything
uneven: false # each whole shift has a random probability of its own
jitter: null # rows are windows on longer signals, off by up to this many samples
gain_spread: 0.0 # deviation of the log of each row's gain
negated: 0.0 # share of rows whose signal is upside down
mirrored: 0.0 # share of rows that are reversed
gaps: 0.0 # share of samples that are NaN
padding: 0.0 # each row ends in NaN, for up to this share of its length
spikes: 0.0 # share of samples that are off by 30 sigma
noise_tails: null # the noise is Student's t with so many degrees of freedom; 1 is Cauchy
channel_correlation: 0.0 # of the noise, between neighbouring channels
