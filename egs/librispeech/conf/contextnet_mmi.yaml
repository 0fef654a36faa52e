# The medium model of the ContextNet paper; width_factor 2 is the large one.
base: conformer_mmi.yaml
model_type: contextnet
width_factor: 1
