import importlib
import shutil
import sys
from importlib.metadata import EntryPoint

import gymnasium as gym
import pytest

import toys
from agl_env import interfaces, plugins
from agl_env.errors import AGLError
from agl_env.features.extractor import FeatureExtractor
from agl_env.plugins import (
    build_plugin,
    compute_plugin_digest,
    find_untrusted_specs,
    resolve_plugin,
    restrict_plugins,
)

PLUGIN_SOURCE = """
import json
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class Encoder:
    takes, fingerprint = ("aerial",), "constant"

    def __init__(self, weights: Tensor | None = None):
        self.weights = weights

    def space(self, kind):
        return "constant"

    def encode(self, items, kind):
        from user_constants import VALUE

        return np.full((len(items), 1), VALUE, np.float32)


class Penalty:
    def __call__(self, transition):
        return transition.after.left * 0 - 1


def bonus(transition):
    return transition.after.left * 0 + 1


def format_path(path):
    return str(path)
"""
USER_MODULES = ("user_plugins", "user_constants")


def unload_user_modules():
    for name in USER_MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    directory = tmp_path / "code"
    directory.mkdir()
    header = "from __future__ import annotations" if sys.version_info < (3, 14) else ""
    (directory / "user_plugins.py").write_text(header + PLUGIN_SOURCE)
    (directory / "user_constants.py").write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(plugins, "_resolved_specs", set())
    yield directory
    unload_user_modules()


def test_every_built_in_name_resolves():
    for plugin_type, registry in plugins.BUILT_IN.items():
        for name in registry:
            assert isinstance(resolve_plugin(plugin_type, name)[0], type)


def test_constructor_annotations_need_not_be_importable(plugin_directory):
    assert build_plugin("encoder", "user_plugins:Encoder", 3).weights == 3


def test_unexpected_constructor_argument_is_rejected():
    with pytest.raises(AGLError, match="cannot build reward 'sparse:2'"):
        build_plugin("reward", "sparse:2")


def test_restriction_lists_untrusted_specs_without_importing_them(plugin_directory):
    specs = [("encoder", "user_plugins:Encoder"), ("agent", "blind"), ("reward", "user_plugins:x")]
    message = r"runs/a would import and run 'user_plugins:Encoder', 'user_plugins:x'.*--trust-code"
    with pytest.raises(AGLError, match=message), restrict_plugins("runs/a", specs):
        pytest.fail("the block ran")
    assert "user_plugins" not in sys.modules


def test_restriction_covers_specs_resolved_inside_its_block_only(plugin_directory):
    with restrict_plugins("runs/a"), pytest.raises(AGLError, match="--trust-code"):
        build_plugin("encoder", "user_plugins:Encoder")
    assert "user_plugins" not in sys.modules
    assert build_plugin("encoder", "user_plugins:Encoder").fingerprint == "constant"


def test_spec_named_by_the_caller_is_trusted(plugin_directory):
    spec = "user_plugins:Encoder"
    with restrict_plugins("runs/a", [("encoder", spec)], trusted_specs=[spec]):
        assert build_plugin("encoder", spec).fingerprint == "constant"


def test_built_in_and_entry_point_plugins_are_trusted(monkeypatch):
    installed = [EntryPoint("mine", "not_imported:Encoder", "agl.encoders")]
    monkeypatch.setattr(plugins, "entry_points", lambda group: installed)
    monkeypatch.setattr(plugins, "list_plugins", plugins.list_plugins.__wrapped__)
    specs = ["texture", "timm:some/directory", "mine", "mine:argument", "not_imported:Encoder"]
    assert find_untrusted_specs(("encoder", spec) for spec in specs) == []


def test_plugins_of_an_imported_module_are_trusted(plugin_directory):
    importlib.import_module("user_plugins")
    specs = [
        ("encoder", "user_plugins:Encoder"),
        ("reward", "user_plugins:Penalty"),
        ("reward", "user_plugins:bonus"),
        ("dataset", "toys:LabelledDataset"),
        ("matcher", "toys:OffsetMatcher"),
    ]
    assert find_untrusted_specs(specs) == []


@pytest.mark.parametrize("plugin_type", plugins.BUILT_IN)
def test_other_attributes_of_imported_modules_are_untrusted(plugin_directory, plugin_type):
    importlib.import_module("user_plugins")
    specs = [
        "os:system",
        "os:",
        "builtins:str",
        "pathlib:Path",
        "json:JSONEncoder",
        "user_plugins:json.loads",
        "user_plugins:format_path",
        "user_plugins:Missing",
    ]
    assert find_untrusted_specs((plugin_type, spec) for spec in specs) == specs


def test_earlier_resolution_is_trusted_for_that_plugin_type_only(plugin_directory):
    spec = "user_plugins:format_path"
    resolve_plugin("reward", spec)
    assert find_untrusted_specs([("reward", spec)]) == []
    assert find_untrusted_specs([("encoder", spec)]) == [spec]


def test_built_in_plugins_have_no_source_digest():
    assert compute_plugin_digest("encoder", "timm:some/directory") is None
    assert compute_plugin_digest("reward", build_plugin("reward", "sparse")) is None


@pytest.mark.parametrize(
    ("file_name", "is_dependency"),
    [("user_plugins.py", True), ("user_constants.py", True), ("unrelated.py", False)],
)
def test_source_digest_covers_the_module_and_its_imports(
    plugin_directory, file_name, is_dependency
):
    before = compute_plugin_digest("reward", "user_plugins:bonus")
    with (plugin_directory / file_name).open("a") as file:
        file.write("EDITED = True\n")
    assert (compute_plugin_digest("reward", "user_plugins:bonus") != before) == is_dependency


def test_source_digest_follows_relative_imports(plugin_directory):
    package = plugin_directory / "user_constants"
    (package / "terms").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "terms/__init__.py").write_text("from ..scale import SCALE\nterm = abs\n")
    digests = set()
    for scale in (1, 2):
        (package / "scale.py").write_text(f"SCALE = {scale}\n")
        digests.add(compute_plugin_digest("reward", "user_constants.terms:term"))
    assert len(digests) == 2


def test_source_digest_ignores_location_and_line_endings(plugin_directory, monkeypatch):
    before = compute_plugin_digest("encoder", "user_plugins:Encoder")
    unload_user_modules()
    copy = shutil.copytree(plugin_directory, plugin_directory.with_name("copy"))
    (copy / "user_constants.py").write_bytes(b"VALUE = 1\r\n")
    monkeypatch.syspath_prepend(copy)
    assert (
        compute_plugin_digest("encoder", build_plugin("encoder", "user_plugins:Encoder")) == before
    )


def test_edited_encoder_is_not_served_stale_features(plugin_directory):
    for value in (1, 2):
        unload_user_modules()
        (plugin_directory / "user_constants.py").write_text(f"VALUE = {value}\n")
        env = gym.make(toys.ENV_ID, encoder="user_plugins:Encoder")
        assert env.reset()[0]["patch"].tolist() == [value]


def test_features_of_outdated_loaded_code_are_not_reused_after_a_reload(plugin_directory):
    def get_patch_value():
        return gym.make(toys.ENV_ID, encoder="user_plugins:Encoder").reset()[0]["patch"].item()

    assert get_patch_value() == 1
    (plugin_directory / "user_constants.py").write_text("VALUE = 3\n")
    assert get_patch_value() == 1
    unload_user_modules()
    assert get_patch_value() == 3


class CapableMatcher(toys.OffsetMatcher):
    self_contained, trained_on = True, ("digest",)

    def use(self, encoder, goal_encoder):
        self.encoders = encoder, goal_encoder

    def to(self, device):
        self.device = device

    def fit(self, train, val, kind, stage):
        raise NotImplementedError


class Proxy:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)


@pytest.mark.parametrize("wrap", [lambda matcher: matcher, Proxy], ids=["direct", "proxy"])
def test_optional_capabilities_are_detected(wrap):
    encoder, matcher = toys.ColourEncoder(), wrap(CapableMatcher())
    extractor = FeatureExtractor.build_feature_extractor(encoder, matcher=matcher).to(toys.CPU)
    assert (matcher.encoders, matcher.device) == ((encoder, encoder), toys.CPU)
    assert interfaces.get_training_digests(*extractor.plugins) == {"digest"}
    for detect in (interfaces.is_trainable, interfaces.is_self_contained):
        assert (detect(matcher), detect(CapableMatcher), detect(encoder)) == (True, True, False)
