# For two CPU cores.
base: wavenet.yaml
num_stacks: 2
dilations: [1, 2, 4]
kernel_size: 3

optimizer: muon
learning_rate: 0.004
warm_step: 50
weight_decay: 0.1
max_duration: 60
num_epochs: 40
