base: training.yaml
model_type: convnet
width: 192
num_encoder_layers: 8
feedforward_dim: 384
kernel_size: 5
