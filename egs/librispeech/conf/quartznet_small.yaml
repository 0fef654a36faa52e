base: quartznet_5x5.yaml
block_layers: 2
width: 96
kernel_scale: 0.1
min_step_duration: 60
