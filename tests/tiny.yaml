# LF-MMI's warm-up is in a file, so that a test can add --loss ctc. As a flag it would then be an error.
base: ../egs/librispeech/conf/two_cores.yaml
loss: mmi
ctc_warmup_steps: 3
