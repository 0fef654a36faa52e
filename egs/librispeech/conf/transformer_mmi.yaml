base: conformer_mmi.yaml
revision: 2
model_type: transformer
position_kernel_size: 5
