model_type: convnet
width: 64
num_encoder_layers: 4
feedforward_dim: 128
spectral_channels: 0
context_every: 0

ctc_weight: 0.5
regularization: 0  # two words need no more than the masks below

base_rate: 0.005
weight_decay: 0.1
min_step_duration: 30
num_epochs: 40

time_stretch: 0.15
frequency_stretch: 0.05
frequency_mask_bins: 8
time_mask_frames: 10
