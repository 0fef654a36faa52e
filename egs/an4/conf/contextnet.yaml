# A small ContextNet in its paper's form.
base: training.yaml
model_type: contextnet
width_factor: 0.375
stage_blocks: [1, 1, 1, 1, 1]
block_layers: 1
spectral_channels: 0
identity_shortcuts: false
dropout: 0
