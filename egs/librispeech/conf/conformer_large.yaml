# The size of the Conformer paper's large model.
base: conformer_mmi.yaml
attention_dim: 512
nhead: 8
num_encoder_layers: 17
