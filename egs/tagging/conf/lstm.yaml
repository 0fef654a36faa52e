model_type: lstm
optimizer: adamw
learning_rate: 0.01
warm_step: 30
weight_decay: 0.01
num_epochs: 2
best_by: accuracy
