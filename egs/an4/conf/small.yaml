# A model soon memorises half an hour of speech, so this one has short kernels and heavy augmentation.
base: training.yaml
model_type: convnet
subsampling: 3
width: 128
num_encoder_layers: 6
feedforward_dim: 256
kernel_size: 3

base_rate: 0.008
weight_decay: 0.05
num_epochs: 24

time_stretch: 0.25
time_warp_frames: 20
frequency_stretch: 0.15
spectral_drift: 1.0
