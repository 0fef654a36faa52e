sampling_rate: 8000
num_mel_bins: 40
speed_perturb: true
lexicon: lexicon.txt
optional_silence: false
lm_order: 1
