# For hundreds of millions of words, and GPUs.
width: 768
num_layers: 12
num_pieces: 8192
batch_size: 256
