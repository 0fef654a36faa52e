model_type: deepspeech2
tokens: char
loss: ctc

base_rate: 0.004
num_epochs: 10

frequency_mask_bins: 30
