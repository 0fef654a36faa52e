# small.yaml, for rooms, noise and telephones. It needs no download.
base: small.yaml

room_prob: 0.3
music_prob: 0.1
babble_prob: 0.05
noise_prob: 0.2
telephone_prob: 0.12
codec_prob: 0.03
