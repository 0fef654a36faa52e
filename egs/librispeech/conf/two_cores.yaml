# How the small models train on two CPU cores. The other files name this one as their base.
time_stretch: 0.1
frequency_stretch: 0.12
spectral_drift: 1.0
frequency_mask_bins: 20
time_masks_per_second: 2
time_mask_frames: 10
