"""The `pretrained` matcher."""

from agl_encoders.dense.matcher import DenseMatcher
from agl_encoders.pretrained.runs import get_pretrained_directory


class PretrainedMatcher(DenseMatcher):
    """The `dense` matcher with the weights that ship with the package. `fit` does nothing."""

    def __init__(self) -> None:
        super().__init__(get_pretrained_directory())
