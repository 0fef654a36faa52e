base: two_cores.yaml
model_type: contextnet
spectral_channels: 32
subsampling: 3
width_factor: 0.75
stage_blocks: [2, 2, 2, 0, 0]
block_layers: 1
dropout: 0
