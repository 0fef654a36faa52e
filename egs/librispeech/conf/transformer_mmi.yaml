base: conformer_mmi.yaml
model_type: transformer
vgg_frontend: true
