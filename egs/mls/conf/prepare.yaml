feature_type: mel
num_mel_bins: 128
tokens: char
initial_case: lower  # upper case would turn ß into SS
