base: conformer_mmi.yaml
att_rate: 0.7
