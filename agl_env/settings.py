"""Base classes of configuration tables. This module imports no torch, so `--help` stays fast."""

from os import PathLike
from typing import Annotated, Any, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class SettingsModel(BaseModel):
    """An immutable configuration table that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _coerce_sequence(cls, value: Any, info: ValidationInfo) -> Any:
        """For a tuple field, accept a scalar as one element, and paths as strings."""
        is_tuple = get_origin(cls.model_fields[str(info.field_name)].annotation) is tuple
        if is_tuple and isinstance(value, str | int | float | PathLike):
            value = [value]
        if is_tuple and isinstance(value, list | tuple):
            return [str(item) if isinstance(item, PathLike) else item for item in value]
        return value


class SupervisedSettings(SettingsModel):
    """Hyperparameters of supervised training."""

    steps: PositiveInt = 1000
    """Optimizer steps."""
    batch: PositiveInt = 128
    """Examples per step."""
    lr: PositiveFloat = 3e-3
    """Peak learning rate."""
