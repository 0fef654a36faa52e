# For Mini LibriSpeech, and an hour or two on a CPU.
base: small.yaml
width: 192
num_encoder_layers: 12
feedforward_dim: 448
dropout: 0.05

weight_decay: 0.08
num_epochs: 12

time_stretch: 0.15
time_mask_frames: 15
