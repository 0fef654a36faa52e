base: two_cores.yaml
model_type: tdnn_lstm
width: 128
num_tdnn_layers: 2
num_lstm_layers: 2
dropout: 0
loss: ctc
base_rate: 0.004
