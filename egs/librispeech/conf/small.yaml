# For two CPU cores and Mini LibriSpeech.
model_type: convnet
width: 256
num_encoder_layers: 8
feedforward_dim: 512
kernel_size: 7

loss: mmi
ctc_warmup_steps: 300
ctc_weight: 0.2

optimizer: muon
schedule: linear
learning_rate: 0.004
warm_step: 100
weight_decay: 0.05
max_duration: 100

time_stretch: 0.1
frequency_stretch: 0.08
frequency_mask_bins: 15
time_masks_per_second: 0.8
time_mask_frames: 20
