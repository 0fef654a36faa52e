# The size of the ContextNet paper's medium model; width_factor 2 is the large one.
base: conformer_mmi.yaml
revision: 2
model_type: contextnet
width_factor: 1
identity_shortcuts: true
