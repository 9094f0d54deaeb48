"""The training examples of the learned matcher, on the CPU and with static shapes."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from agl_encoders.matchers import crops
from agl_encoders.matchers.crops import BATCH_SIZE, LatticeDataset
from agl_encoders.matchers.image_pool import LatticeCrops, decode_scene
from agl_encoders.matchers.learned import LearnedMatcher
from agl_encoders.matchers.network import OffsetNetwork
from agl_encoders.matchers.texture import preprocess_patches
from agl_encoders.muon import Muon
from agl_env.data.scene import ArrayImage, Scene, extract_patches
from agl_env.errors import AGLError
from agl_env.training.stage import TrainingStage


def make_image(height, width):
    rng = np.random.default_rng([height, width])
    return ArrayImage(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


SCENES = [
    Scene("one date", (3, 3), make_image(210, 150)),
    Scene("tiny cells", (3, 4), make_image(13, 22)),
    Scene("two dates", (4, 3), make_image(120, 270), before=make_image(100, 200)),
]


def build_dataset(scenes=SCENES, static_shapes=True, device="cpu"):
    torch.manual_seed(0)
    dataset = LatticeDataset(scenes, OffsetNetwork().to(device), static_shapes)
    dataset.fill_pool(np.random.default_rng(0))
    return dataset


def test_sliced_patches_are_those_of_a_flipped_scene_with_a_gap():
    values = [0], [[0, 0]], [[70, 50]], [[7, 5]], [True]
    actual = build_dataset(SCENES[:1]).pool.slice_patches(
        LatticeCrops(*map(torch.tensor, values)), 3
    )
    patches = extract_patches(SCENES[0].search.read()[::-1], (3, 3), 0.2)
    torch.testing.assert_close(actual, preprocess_patches(torch.from_numpy(patches.copy())))


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)
def test_gathered_patches_equal_sliced_ones(device):
    dataset = build_dataset(device=device)
    for _ in range(8):
        batch, _ = dataset.sample_crops()
        pixels, spectra = dataset.pool.gather_patches(batch, dataset.size)
        expected_pixels, expected_spectra = dataset.pool.slice_patches(batch, dataset.size)
        assert (pixels - expected_pixels).abs().max() <= 1  # uint8 resizing rounds twice
        torch.testing.assert_close(spectra, expected_spectra, atol=0.1, rtol=0)


def test_crops_follow_the_configured_distribution():
    dataset = build_dataset([SCENES[0], SCENES[2]])
    batches, flags = zip(*(dataset.sample_crops() for _ in range(1000)), strict=True)
    layer, corner, cell_size, margin, is_flipped = map(torch.stack, zip(*batches, strict=True))
    has_two_dates = torch.stack(flags)
    assert has_two_dates.float().mean(0).tolist() == pytest.approx([0.06, 0.7] * 2, abs=0.04)
    assert is_flipped.float().mean() == pytest.approx(0.5, abs=0.03)
    assert (margin[:, 0, 0] > 0).float().mean() == pytest.approx(0.81, abs=0.04)
    assert (cell_size[:, 0, 0].min(), cell_size[:, 0, 0].max()) == (45, 69)  # 0.65 to 1 of 70
    image_size = torch.tensor([[210, 150], [120, 270], [120, 270]])[layer]
    assert corner.min() == 0 and (corner + 3 * cell_size - image_size).max() == 0
    shift = corner[:, BATCH_SIZE:] - corner[:, :BATCH_SIZE]
    assert shift.abs().amax((0, 2)).tolist() == [3, 1, 3, 1]
    assert layer[has_two_dates[:, 1]][:, [1, BATCH_SIZE + 1]].unique(dim=0).tolist() == [[1, 2]]
    assert layer[~has_two_dates[:, 1], 1].unique().tolist() == [1, 2]


def test_static_and_dynamic_shapes_give_the_same_losses(monkeypatch):
    def get_fixed_matrices(self, count, generator):
        return self.rgb_to_opponent.expand(count, 3, 3)

    monkeypatch.setattr(LatticeDataset, "_sample_colour_matrices", get_fixed_matrices)
    static, dynamic = build_dataset(), build_dataset(static_shapes=False)
    static.network.eval()
    dynamic.network.eval()
    for seed in range(4):
        losses = [d.compute_losses(torch.Generator().manual_seed(seed)) for d in (static, dynamic)]
        torch.testing.assert_close(*losses, atol=2e-3, rtol=0)


class ForbidHostData(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tensor", "as_tensor", "new_tensor", "tolist", "numpy")
        return function(*args, **(kwargs or {}))


class RequireMetaTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        assert all(x.is_meta or not x.ndim for x in leaves if isinstance(x, torch.Tensor)), function
        return function(*args, **(kwargs or {}))


def test_a_training_step_has_no_host_synchronisation_or_copy():
    """A meta tensor has no data, so reading a value or deriving a shape from one raises."""
    dataset = build_dataset(static_shapes=None, device="meta")
    parameters = list(dataset.network.parameters())
    optimizer = Muon(parameters, 0.02)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.02, device="meta")
    with ForbidHostData(), RequireMetaTensors():
        sum(dataset.compute_losses().values()).backward()
        optimizer.step()
    assert dataset.static_shapes and len(optimizer.state) == len(parameters)


def test_the_static_loss_traces_with_fake_tensors():
    dataset = build_dataset()
    with FakeTensorMode(allow_non_fake_inputs=True):
        losses = dataset.compute_losses()
    assert {name: loss.shape for name, loss in losses.items()} == {"offset": (), "changed": ()}


def test_muon_gives_the_same_update_with_a_tensor_learning_rate():
    def train_layer(lr):
        torch.manual_seed(0)
        layer = torch.nn.Linear(5, 3)
        optimizer = Muon(layer.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = lr
        layer(torch.randn(4, 5)).square().sum().backward()
        optimizer.step()
        return layer.state_dict()

    torch.testing.assert_close(train_layer(torch.tensor(0.1)), train_layer(0.1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_cuda_learns_its_training_scenes():
    smooth = np.random.default_rng(0).normal(size=(160, 160, 3)).cumsum(0).cumsum(1)
    image = (255 * (smooth - smooth.min()) / np.ptp(smooth)).astype(np.uint8)
    scenes, log = [Scene("smooth", (5, 5), ArrayImage(image))], {}
    stage = TrainingStage(device=torch.device("cuda"), logger=lambda *entry: log.update(entry[2]))
    LearnedMatcher(steps=200).to("cuda").fit(scenes, scenes, "aerial", stage)
    assert log["val_nats"] > 0.3


def test_the_pool_is_bounded_and_depends_only_on_the_rng(monkeypatch):
    monkeypatch.setattr(crops, "MAX_POOL_BYTES", 150_000)
    scenes = [Scene(str(index), (3, 3), make_image(150 + index, 210)) for index in range(6)]
    dataset = build_dataset(scenes)
    for seed in (1, 2):
        dataset.fill_pool(np.random.default_rng(seed))
        expected = np.sort(np.random.default_rng(seed).permutation(6)[:2]) + 150
        assert dataset.pool.image_size[:, 0].tolist() == expected.tolist()


def test_large_cells_are_downsampled_and_both_dates_get_one_size():
    scene = Scene("large", (2, 2), make_image(700, 900), before=make_image(90, 80))
    assert [layer.shape for layer in decode_scene(scene).layers] == [(233, 300, 3)] * 2


def test_cells_under_4_px_are_rejected():
    with pytest.raises(AGLError, match="4 px"):
        build_dataset([Scene("tiny", (5, 5), make_image(15, 15))])
