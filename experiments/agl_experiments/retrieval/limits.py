"""Reject training settings that cannot fit in memory, before any data is read.

The estimates are lower bounds, so settings that pass may still run out of memory.
"""

from collections.abc import Mapping

import torch

from agl_encoders.piis.settings import PiisSettings
from agl_encoders.unigeo.settings import UniGeoSettings
from agl_env.errors import AGLError
from agl_env.settings import SettingsModel
from agl_experiments.config import flatten_tables
from agl_experiments.memory import get_total_bytes

BYTES_PER_PARAMETER = 12  # a float32 weight, its gradient and one optimizer moment
ACTIVATION_BYTES_PER_PIXEL = 128  # of a convolutional backbone's input


def check_piis_memory(settings: PiisSettings, device: torch.device) -> None:
    """Raise `AGLError` if a training step of `settings` exceeds the memory of `device`."""
    step_bytes = 2 * settings.batch * settings.size**2 * ACTIVATION_BYTES_PER_PIXEL
    _check_estimates({("batch", "size"): step_bytes}, settings, device)


def check_unigeo_memory(settings: UniGeoSettings, device: torch.device) -> None:
    """Raise `AGLError` if some stage of `settings` exceeds the memory of `device`."""
    align, generate, verify = settings.align, settings.generate, settings.verify
    dit_tokens = (generate.size // (8 * generate.patch)) ** 2
    dit_width_sum = generate.blocks * generate.width
    group_bytes = (1 + verify.mined + verify.generated) * 2 * align.width * 4  # Phi of one query
    estimates: dict[tuple[str, ...], int] = {
        ("text_length",): settings.text_length * align.width * 512,
        ("describe.batch",): settings.describe.batch * 2**20,
        ("align.width",): 32 * align.width**2 * BYTES_PER_PARAMETER,
        ("align.batch", "align.width"): align.batch * (16 * align.batch + 4096 * align.width),
        ("generate.pairs",): generate.pairs * 1024,
        ("generate.width", "generate.blocks"): 16
        * dit_width_sum
        * generate.width
        * BYTES_PER_PARAMETER,
        ("generate.batch", "generate.size", "generate.blocks"): generate.batch
        * dit_tokens
        * dit_width_sum
        * 32,
        ("verify.batch", "verify.mined", "verify.generated"): (verify.batch + 256) * group_bytes,
        ("verify.views", "generate.size"): verify.views * generate.size**2 * 3,
    }
    _check_estimates(estimates, settings, device)


def _check_estimates(
    estimates: Mapping[tuple[str, ...], int], settings: SettingsModel, device: torch.device
) -> None:
    total_bytes, values = get_total_bytes(device), flatten_tables(settings.model_dump())
    keys = max(estimates, key=estimates.__getitem__)
    if estimates[keys] > total_bytes:
        remedy = " or ".join(f"{key} (now {values[key]})" for key in keys)
        raise AGLError(
            f"training needs at least {estimates[keys] >> 30:,} GiB, but {device} has "
            f"{total_bytes / 2**30:,.1f} GiB; lower {remedy}"
        )
