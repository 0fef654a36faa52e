# Fine-tunes a model of English letters to AN4's phones. It needs the extra huggingface.
init_from: facebook/wav2vec2-base-960h
model_type: huggingface
num_encoder_layers: 9
freeze: [feature_projection, pos_conv_embed, layer_norm, layers.0-3]
dropout: 0.05

ctc_weight: 0.5

optimizer: adamw
learning_rate: 0.0002
output_lr_factor: 30
warm_share: 0.05
max_duration: 8
num_epochs: 1
