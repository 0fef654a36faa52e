# For two CPU cores and Mini LibriSpeech.
base: two_cores.yaml
model_type: convnet
subsampling: 3
width: 160
num_encoder_layers: 8
feedforward_dim: 384
