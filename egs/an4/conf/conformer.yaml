base: training.yaml
model_type: conformer
attention_dim: 96
num_encoder_layers: 3
feedforward_dim: 256
kernel_size: 9
frontend_channels: 16
dropout: 0
