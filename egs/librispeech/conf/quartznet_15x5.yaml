# Needs prepare.sh --tokens char.
model_type: quartznet
num_blocks: 15
tokens: char
loss: ctc
base_rate: 0.004
