# The Conformer in its paper's form, with the VGG front end that snowfall gave it.
model_type: conformer
vgg_frontend: true

loss: mmi
base_rate: 0.004
time_warp_frames: 80
