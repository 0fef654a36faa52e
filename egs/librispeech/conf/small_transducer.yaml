# small.yaml's encoder as a transducer.
base: small.yaml
loss: transducer
predictor_dim: 128
joiner_dim: 128
ctc_weight: 0.2
