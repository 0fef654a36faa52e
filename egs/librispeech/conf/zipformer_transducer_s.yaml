# The smallest of icefall's three Zipformers.
base: zipformer_transducer.yaml
stack_layers: [2, 2, 2, 2, 2, 2]
stack_dims: [192, 256, 256, 256, 256, 256]
stack_feedforward_dims: [512, 768, 768, 768, 768, 768]
