# How the small models train on two CPU cores. The other files name this one as their base.
loss: mmi
ctc_warmup_steps: 300
ctc_weight: 0.2

optimizer: muon
schedule: linear
learning_rate: 0.004
warm_step: 100
weight_decay: 0.1
max_duration: 100

time_stretch: 0.1
frequency_stretch: 0.12
spectral_drift: 1.0
frequency_mask_bins: 20
time_masks_per_second: 2
time_mask_frames: 10
