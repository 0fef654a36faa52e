base: training.yaml
model_type: transformer
attention_dim: 128
num_encoder_layers: 4
feedforward_dim: 256
frontend_channels: 32
dropout: 0
num_epochs: 12
