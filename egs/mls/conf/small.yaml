# For two CPU cores.
base: deepspeech2.yaml
conv_channels: 8
rnn_type: lstm
width: 128
num_rnn_layers: 2
subsampling: 3
dropout: 0

min_step_duration: 30

frequency_mask_bins: 15
time_mask_frames: 15
