# Three times the small Conformer. Only the sizes differ: the rate and the warm-up follow from them.
base: conformer_mmi_small.yaml
attention_dim: 160
num_encoder_layers: 8
feedforward_dim: 320
