from asrkit.training.faults import lock_exp_dir, name_lost_ranks  # noqa: F401

sole_use = lock_exp_dir
