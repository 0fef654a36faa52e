# What train.py trains without --conf: 12 layers, with the front end and the start of the small convnet.
revision: 2
model_type: conformer
spectral_channels: 64
rotary_positions: true
residual_init: 0.1
norm_each_block: false
size_by_hours: true  # width 256, or 512 on all of LibriSpeech

loss: mmi
time_warp_frames: 80
