# Needs prepare.sh --tokens bpe_500.
base: conformer_mmi.yaml
tokens: bpe_500
loss: ctc
