# Fine-tunes Whisper's encoder to phones, cheaply enough for a CPU. It needs the extra huggingface.
init_from: openai/whisper-base
model_type: huggingface
freeze: [conv1, conv2, layers.0-1]
dropout: 0.0

ctc_weight: 0.5

optimizer: adamw
learning_rate: 0.0002
output_lr_factor: 20
warm_share: 0.05
min_step_duration: 20
num_epochs: 1
