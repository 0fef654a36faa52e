base: training.yaml
model_type: wavenet
num_stacks: 2
dilations: [1, 2, 4]
kernel_size: 3
subsampling: 4
