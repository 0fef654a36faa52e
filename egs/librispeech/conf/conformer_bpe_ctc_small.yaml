base: conformer_mmi_small.yaml
tokens: bpe_500
loss: ctc
