"""Forward and backward passes written by hand for the CPU."""
