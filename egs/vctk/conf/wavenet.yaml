model_type: wavenet
tokens: char
loss: ctc

optimizer: adam
schedule: cosine
learning_rate: 1e-3
warm_step: 300

time_stretch: 0.1
frequency_mask_bins: 2
time_mask_frames: 20
