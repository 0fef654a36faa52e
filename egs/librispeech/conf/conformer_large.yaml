# The large model of the Conformer paper.
base: conformer_mmi.yaml
attention_dim: 512
nhead: 8
num_encoder_layers: 17
warm_step: 10000
