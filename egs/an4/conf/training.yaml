# How every encoder trains on AN4. The other files name this one as their base.
ctc_weight: 0.5
regularization: 0  # its masks and decay are tuned, and consistency gains nothing

base_rate: 0.004
weight_decay: 0.1
min_step_duration: 60
num_epochs: 8

time_stretch: 0.15
frequency_stretch: 0.12
spectral_drift: 0.7
frequency_mask_bins: 18
time_masks_per_second: 1.2
time_mask_frames: 10
