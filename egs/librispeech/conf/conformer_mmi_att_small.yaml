base: conformer_mmi_small.yaml
att_rate: 0.3
num_decoder_layers: 2
decoder_feedforward_dim: 256
decoder_dropout: 0
