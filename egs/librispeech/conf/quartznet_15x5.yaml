# Needs prepare.sh --tokens char.
revision: 2
model_type: quartznet
num_blocks: 15
tokens: char
loss: ctc
base_rate: 0.004
