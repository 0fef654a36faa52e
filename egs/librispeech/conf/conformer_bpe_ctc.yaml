# Needs prepare.sh --tokens bpe_500.
model_type: conformer
tokens: bpe_500
loss: ctc
time_warp_frames: 80
