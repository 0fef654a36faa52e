# Also the alignment model: train it with --exp-dir egs/librispeech/exp-ali.
model_type: tdnn_lstm
loss: ctc
base_rate: 0.004
num_epochs: 10
