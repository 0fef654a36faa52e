# A small BERT, from scratch.
base: lstm.yaml
model_type: bert
learning_rate: 0.002
warm_step: 100
num_epochs: 3
