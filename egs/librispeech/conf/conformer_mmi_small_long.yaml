# The small Conformer, for an hour on a CPU.
base: conformer_mmi_small.yaml

weight_decay: 0.08
num_epochs: 12

time_stretch: 0.15
time_mask_frames: 15
