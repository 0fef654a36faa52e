base: zipformer_transducer.yaml
streaming: true
