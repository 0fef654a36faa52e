# For two CPU cores and Mini LibriSpeech.
base: two_cores.yaml
revision: 2
model_type: convnet
subsampling: 3
spectral_channels: 32
width: 160
num_encoder_layers: 8
feedforward_dim: 384
kernel_size: 5
context_every: 3
