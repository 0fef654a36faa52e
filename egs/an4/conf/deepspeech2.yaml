base: training.yaml
model_type: deepspeech2
conv_channels: 8
rnn_type: lstm
width: 96
num_rnn_layers: 2
subsampling: 4
dropout: 0
