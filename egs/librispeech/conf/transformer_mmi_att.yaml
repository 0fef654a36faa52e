base: transformer_mmi.yaml
att_rate: 0.7
