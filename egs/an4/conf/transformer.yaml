# A small Transformer in its paper's form.
base: training.yaml
model_type: transformer
attention_dim: 128
num_encoder_layers: 4
feedforward_dim: 256
frontend_channels: 32
rotary_positions: false
residual_init: 1
position_kernel_size: 0
dropout: 0
num_epochs: 12
