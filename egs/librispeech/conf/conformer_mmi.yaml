# The defaults, with time warping and a start on CTC.
model_type: conformer
loss: mmi
ctc_warmup_steps: 1000
time_warp_frames: 80
