# The first third of BERT, which two CPU cores can train. --num-layers 12 takes all of it.
base: lstm.yaml
model_type: bert
pretrained: google-bert/bert-base-cased
num_layers: 4
learning_rate: 0.0002
num_epochs: 1
