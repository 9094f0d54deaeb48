"""Independent random streams as tensor arithmetic, one per environment.

A `torch.Generator` is one stream for a whole tensor, and differs between the CPU and CUDA. These
streams are SplitMix64: a counter and a hash, so they give the same values on every device.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# The generator's unsigned constants as int64, whose arithmetic wraps to the same bits.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def advance_streams(counters: Tensor, mask: Tensor) -> Tensor:
    """Return int64 `counters`, advanced by one draw where the boolean `mask` is true."""
    return counters + INCREMENT * mask


def compute_uniform(counters: Tensor) -> Tensor:
    """Return the current draw of each stream, as float64 in [0, 1)."""
    bits = counters
    for shift, multiplier in MIXING_ROUNDS:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    return _shift_right(bits ^ _shift_right(bits, 31), 11).double() * 2.0**-53


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """A logical shift; `>>` on int64 extends the sign."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
