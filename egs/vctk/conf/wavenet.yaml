model_type: wavenet
tokens: char
loss: ctc

base_rate: 0.004

time_stretch: 0.1
frequency_mask_bins: 2
time_mask_frames: 20
