"""Running callables on threads, devices or Slurm."""
