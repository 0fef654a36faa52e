base: quartznet_15x5.yaml
num_blocks: 5
