base: training.yaml
model_type: convnet
width: 128
num_encoder_layers: 8
feedforward_dim: 256
kernel_size: 5
num_epochs: 22
