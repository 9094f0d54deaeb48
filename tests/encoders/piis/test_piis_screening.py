import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from agl_encoders.piis.screening import ScreeningModule, compute_entropy, split_bands
from agl_encoders.piis.settings import DEFAULT_BAND_EDGES as EDGES


@given(st.integers(1, 40), st.integers(1, 40))
@example(2, 2)
@example(1, 2)
@example(3, 2)
def test_bands_equal_square_masks_of_the_full_spectrum(height, width):
    maps = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    bands, indices = split_bands(maps, EDGES)
    assert torch.allclose(sum(bands), maps, atol=1e-5)
    assert all(band.abs().max() > 1e-3 for band in bands)
    fy, fx = (torch.fft.fftfreq(n, dtype=torch.float64).abs() + 1e-9 for n in (height, width))
    radius = torch.maximum(fy[:, None], fx).clamp(max=0.499)
    for band, index in zip(bands, indices, strict=True):
        mask = (EDGES[index] <= radius) & (radius < EDGES[index + 1])
        assert torch.allclose(band, torch.fft.ifft2(torch.fft.fft2(maps) * mask).real, atol=1e-5)
    assert max(height, width) < 9 or indices == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("y_cycles", "x_cycles", "band"),
    [(0, 0, 0), (2, 2, 0), (3, 0, 1), (1, 5, 1), (0, 6, 2), (-11, 11, 2), (12, 1, 3), (24, 24, 3)],
)
def test_a_sinusoid_lies_in_one_band(y_cycles, x_cycles, band):
    """Over 48 pixels, the band edges are at 3, 6 and 12 cycles, and Nyquist at 24."""
    y, x = torch.meshgrid(torch.arange(48), torch.arange(48), indexing="ij")
    wave = torch.cos(2 * torch.pi * (y_cycles * y + x_cycles * x) / 48)
    assert torch.allclose(split_bands(wave[None, None], EDGES)[0][band][0, 0], wave, atol=1e-4)


def test_entropy_is_zero_for_a_point_and_one_for_a_constant():
    bands = torch.zeros(3, 1, 4, 4)
    bands[0, 0, 0, 0], bands[1], bands[2, 0, 0] = 1, 1, 1
    assert compute_entropy(bands).tolist() == pytest.approx([0, 1, 0.5], abs=1e-6)


def test_a_new_module_is_the_identity():
    maps = torch.randn(2, 3, 16, 16)
    assert torch.allclose(ScreeningModule(3, EDGES)(maps), maps, atol=1e-5)


def test_zero_attention_halves_a_band():
    module, maps = ScreeningModule(3, EDGES), torch.randn(2, 3, 16, 16)
    module.look.bias.data[3] = -100
    assert torch.allclose(module(maps), maps - split_bands(maps, EDGES)[0][3] / 2, atol=1e-5)


def test_the_module_trains_in_bf16_after_inference_mode():
    module, maps = ScreeningModule(4, EDGES), torch.randn(2, 4, 7, 5).bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        with torch.inference_mode():
            module(maps)
        screened = module(maps)
    screened.float().square().sum().backward()
    assert screened.dtype == torch.bfloat16 and torch.allclose(screened, maps, atol=0.02)
    assert module.guidance.grad.abs().max() > 0 and maps.grad.isfinite().all()
