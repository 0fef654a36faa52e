base: two_cores.yaml
model_type: contextnet
width_factor: 0.375
stage_blocks: [1, 1, 1, 1, 1]
block_layers: 1
dropout: 0
