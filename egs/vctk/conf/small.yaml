# For two CPU cores.
base: wavenet.yaml
num_stacks: 2
dilations: [1, 2, 4]
kernel_size: 3

weight_decay: 0.1
regularization: 0  # consistency would double the time
min_step_duration: 60
num_epochs: 40
