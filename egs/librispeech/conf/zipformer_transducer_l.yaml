# The largest of icefall's three Zipformers.
base: zipformer_transducer.yaml
stack_layers: [2, 2, 4, 5, 4, 2]
stack_dims: [192, 256, 512, 768, 512, 256]
stack_feedforward_dims: [512, 768, 1536, 2048, 1536, 768]
