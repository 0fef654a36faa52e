base: training.yaml
model_type: convnet
width: 160
num_encoder_layers: 8
feedforward_dim: 320
kernel_size: 5
num_epochs: 40
