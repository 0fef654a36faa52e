# The Conformer in its paper's form, with the VGG front end that snowfall gave it.
model_type: conformer
vgg_frontend: true
rotary_positions: false
residual_init: 1
norm_each_block: true

base_rate: 0.004
time_warp_frames: 80
