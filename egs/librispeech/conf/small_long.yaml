# The best model for Mini LibriSpeech: 5.6 M parameters, with every regulariser, and with rooms and noise.
# It takes minutes on a GPU, or ten hours on one core with bfloat16. Prepare with --p-order 3.
base: conformer_mmi_small_long.yaml
attention_dim: 192
nhead: 3
num_encoder_layers: 9
feedforward_dim: 448
dropout: 0.1

num_epochs: 36
weight_decay: 0.2

frequency_masks: 3
frequency_stretch: 0.15
consistency_weight: 0.2
context_weight: 0.1
splice_prob: 0.6
splice_words: 2.5
splice_start_epoch: 4
room_prob: 0.25
music_prob: 0.08
babble_prob: 0.06
noise_prob: 0.14
