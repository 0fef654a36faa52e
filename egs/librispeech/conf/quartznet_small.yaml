base: quartznet_5x5.yaml
block_layers: 2
width: 96
kernel_scale: 0.1
max_lr: 3e-3
max_duration: 60
