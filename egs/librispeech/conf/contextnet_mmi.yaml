# The size of the ContextNet paper's medium model; width_factor 2 is the large one.
base: conformer_mmi.yaml
model_type: contextnet
