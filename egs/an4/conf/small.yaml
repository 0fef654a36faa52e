# Half an hour of speech is soon learnt by heart, so the blocks see little of it at once, and it is much distorted.
base: training.yaml
revision: 2
model_type: convnet
subsampling: 3
spectral_channels: 32
width: 128
num_encoder_layers: 6
feedforward_dim: 256
kernel_size: 3
context_every: 3

base_rate: 0.008
weight_decay: 0.05
num_epochs: 24

time_stretch: 0.25
time_warp_frames: 20
frequency_stretch: 0.15
spectral_drift: 1.0
