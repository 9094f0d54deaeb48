"""Cached bf16 weights give the result of plain autocast."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from agl_encoders.pretrained.bfloat16 import BFloat16WeightCache
from tiny_checkpoints import set_bf16_support


@pytest.fixture(autouse=True)
def bf16(float32_with_empty_cache, monkeypatch):
    set_bf16_support(monkeypatch, True)


def build_network(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 8, bias=False)
    return nn.Sequential(*layers).requires_grad_(False)


def assert_matches_autocast(cache, model, x):
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
    with cache.autocast(torch.device("cpu")):
        torch.testing.assert_close(model(x), expected, atol=0.01, rtol=1e-5)


@pytest.mark.parametrize("shape", [(24, 1), (24, 70), (24, 5, 3), (24, 2, 3, 4)])
def test_output_matches_autocast_and_the_network_is_restored(shape):
    model, x = build_network(0), torch.randn(shape).movedim(0, -1)
    expected = model(x)
    assert_matches_autocast(BFloat16WeightCache(model), model, x)
    assert torch.equal(model(x), expected)


def test_changed_weights_invalidate_the_cache():
    model, x = build_network(0), torch.randn(4, 24)
    cache = BFloat16WeightCache(model)
    assert_matches_autocast(cache, model, x)
    model.load_state_dict(build_network(1).state_dict())
    assert_matches_autocast(cache, model, x)
    model.requires_grad_()
    model(x).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    assert_matches_autocast(cache, model, x)
    model.requires_grad_(False)
    assert_matches_autocast(cache, model, x)


def test_a_filled_cache_can_be_pickled():
    model, x = build_network(0), torch.randn(4, 24)
    cache = BFloat16WeightCache(model)
    assert_matches_autocast(cache, model, x)
    assert_matches_autocast(*pickle.loads(pickle.dumps((cache, model))), x)


def raise_schema_error(*args):
    raise RuntimeError("expected at most 5 arguments")


PACKING = {"_is_mkldnn_bf16_supported": lambda: True, "_reorder_linear_weight": torch.clone}


@pytest.mark.parametrize(
    "operators",
    [{}, PACKING, PACKING | {"_linear_pointwise": raise_schema_error}],
    ids=["none", "one-missing", "other-signature"],
)
def test_private_mkldnn_operators_are_optional(operators, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    model, x = build_network(0), torch.randn(4, 24)
    assert_matches_autocast(BFloat16WeightCache(model), model, x)
