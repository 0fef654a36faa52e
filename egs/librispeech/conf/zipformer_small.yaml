# A Zipformer of the small Conformer's size.
base: two_cores.yaml
model_type: zipformer
spectral_channels: 32
subsampling: 3
stack_strides: [1, 2, 1]
stack_layers: [1, 1, 1]
stack_dims: [112, 144, 112]
stack_feedforward_dims: [192, 256, 192]
stack_heads: [2, 2, 2]
stack_kernel_sizes: [9, 9, 9]
dropout: 0
