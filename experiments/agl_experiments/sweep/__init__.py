"""`agl sweep`: variants of a config, times seeds, in batches on local processes, Ray or Slurm."""

from agl_experiments.sweep.driver import SweepResult, sweep

__all__ = ["SweepResult", "sweep"]
