# Also the alignment model: train it with --exp-dir egs/librispeech/exp-ali.
model_type: tdnn_lstm
loss: ctc
optimizer: adamw
schedule: cosine
learning_rate: 1e-3
warm_step: 500
weight_decay: 5e-4
num_epochs: 10
