feature_type: mfcc
num_mel_bins: 40
num_ceps: 20
tokens: char
