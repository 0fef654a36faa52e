# small.yaml, for live audio: decode.py --chunk-ms 320.
base: small.yaml
streaming: true
