base: conformer_mmi.yaml
model_type: transformer
