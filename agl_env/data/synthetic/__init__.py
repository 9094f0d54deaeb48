"""The synthetic dataset: procedurally generated scenes with every cue kind."""

from agl_env.data.synthetic.dataset import Synthetic, SyntheticDisaster

__all__ = ["Synthetic", "SyntheticDisaster"]
