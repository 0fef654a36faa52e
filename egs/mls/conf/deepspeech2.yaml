model_type: deepspeech2
tokens: char
loss: ctc

optimizer: adamw
schedule: one_cycle
max_lr: 5e-4
weight_decay: 0.01
num_epochs: 10

frequency_mask_bins: 30
