# icefall's medium Zipformer. Prepare with --tokens bpe_500.
model_type: zipformer
tokens: bpe_500
loss: transducer
time_warp_frames: 80
