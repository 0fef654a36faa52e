# What train.py trains without --conf: the default Conformer, with LF-MMI.
model_type: conformer
size_by_hours: true  # width 256, or 512 on all of LibriSpeech
time_warp_frames: 80
