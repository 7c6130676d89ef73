defaults:
  - _self_
  - data: simulated
  - experiment: null
  - override hydra/job_logging: none

num_classes: null # a number, or auto; null takes the simulation's
sigma: null # the noise level if it is known: one number, or a list with one per channel
method: likelihood # likelihood | moments | jennrich | cp | em | synchronize
seed: 0
device: auto # auto | cpu | cuda
start: null # a saved result, or its run folder, to go on from
assign: null # a saved result, or its run folder, to label the data with; nothing is fitted
overwrite: false # allow a run folder that already holds a run
rank_timeout: 60 # under torchrun, the seconds after which a silent or stuck rank ends the job

# auto decides from the data, and the summary says how.
model:
  shifts: auto # whole | fractional
  noise: auto # white | coloured
  shift_distribution: auto # uniform | learned
  row_noise: auto # equal | varying
  baseline: auto # none | per_row
  gain: auto # equal | varying | signed
  mirror: auto # separate | together
  edges: auto # cyclic | open
  outliers: auto # none | samples
  channel_noise: auto # independent | correlated
  junk: auto # keep
  prior: auto # none
  spare_classes: auto # keep
  order: 3 # of the moment fit, up to 5
  max_classes: 20 # where num_classes=auto stops
  max_passes: null

images:
  diameter: null # of the particle, in Å; null estimates it
  ctf: auto # what the stored images are, if the table does not say: raw | phase_flipped | premultiplied | none
  crop: 65 # larger boxes are Fourier-cropped to at most this for finding classes and angles
  detail: 129 # and to this for averaging
  centring: auto # always | never
  empty_picks: true # set aside images with no particle

study: null # set by the experiment presets

hydra:
  output_subdir: null # the run writes config.yaml itself, once it owns the folder
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
    subdir: ${hydra.job.num}
  help:
    app_name: mra-train
    header: |
      Recover signals and their weights from noisy, cyclically shifted copies.

        python train.py data.d=50 data.n=1e6 data.sigma=4 num_classes=2 method=moments
        python train.py data=file data.path=traces.npy num_classes=auto
        python train.py data=images data.path=particles.mrcs num_classes=10
        python train.py -m data.sigma=1,2,4 seed=0,1,2
