# A small Conformer in its paper's form.
base: training.yaml
model_type: conformer
attention_dim: 96
num_encoder_layers: 3
feedforward_dim: 256
kernel_size: 9
frontend_channels: 16
rotary_positions: false
residual_init: 1
norm_each_block: true
dropout: 0
