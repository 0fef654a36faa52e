speed_perturb: true
