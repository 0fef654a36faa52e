# Needs prepare.sh --tokens char.
model_type: quartznet
num_blocks: 15
tokens: char
loss: ctc
optimizer: adam
schedule: one_cycle
max_lr: 1e-3
pct_start: 0.1
eps: 1e-8
