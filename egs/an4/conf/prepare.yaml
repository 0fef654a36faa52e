speed_perturb: true
lm_order: 3
