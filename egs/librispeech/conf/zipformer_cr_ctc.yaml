# Consistency-regularised CTC. A step runs each utterance twice, so there are half the epochs.
base: zipformer_transducer.yaml
loss: ctc
consistency_weight: 0.2
num_epochs: 10
