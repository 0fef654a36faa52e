base: training.yaml
model_type: quartznet
num_blocks: 5
block_layers: 2
width: 96
kernel_scale: 0.1
dropout: 0
subsampling: 3
