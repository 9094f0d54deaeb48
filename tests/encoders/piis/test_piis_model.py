import pytest
import torch

import tiny
from agl_encoders.piis.encoder import Piis
from agl_encoders.piis.model import SiameseNetwork
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.piis.train import train_piis, validate_model
from agl_encoders.retrieval.datasets.cross_view import CrossViewSplit, RetrievalSample
from agl_env import store
from agl_env.data.scene import ArrayImage
from agl_env.errors import AGLError
from agl_env.training.stage import TrainingStage
from agl_env.training.weights import save_weights


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny.write_timm_model(tmp_path_factory.mktemp("timm") / "resnet")


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("variant", "cn")
def test_training_overfits_sixteen_places(variant, device, backbone):
    # The two images of a place are independent, so only memorization can pair them.
    images = tiny.make_noise_images(32, 1) // 2 + tiny.make_noise_images(32, seed=1) // 2
    samples = [RetrievalSample(ArrayImage(image), str(i % 16)) for i, image in enumerate(images)]
    split = CrossViewSplit("noise", *[samples[:16], samples[16:]] * 2, frozenset())
    settings = PiisSettings(variant=variant, backbone=backbone, size=32, steps=200, lr=5e-3)
    model = SiameseNetwork.from_pretrained(settings)
    assert validate_model(model.eval(), split)["recall@1"] < 0.3
    train_piis(model, split, split, TrainingStage(device=torch.device(device)))
    assert validate_model(model.cpu(), split)["recall@1"] == 1


@pytest.mark.parametrize(("architecture", "variant"), [("test_vit", "c"), ("test_convnext", "n")])
def test_a_saved_model_loads_without_its_pretrained_backbone(architecture, variant, tmp_path):
    backbone = tiny.write_timm_model(tmp_path / "backbone", architecture)
    settings = PiisSettings(variant=variant, backbone=backbone, size=48)
    model = SiameseNetwork.from_pretrained(settings).eval()
    model.screening.look.weight.data.normal_()
    model.save(tmp_path, trained_on=())
    (tmp_path / "backbone").rename(tmp_path / "moved")
    expected = model(model.preprocessing(tiny.make_noise_images(3), torch.device("cpu"))).detach()
    assert Piis(tmp_path).encode(tiny.make_noise_images(3), "drone") == pytest.approx(
        expected, abs=2e-2
    )


def test_a_directory_without_piis_weights_is_rejected(backbone, tmp_path):
    with pytest.raises(AGLError, match="missing"):
        Piis(tmp_path / "missing")
    with pytest.raises(AGLError, match=r"has no piis\.safetensors"):
        Piis(tmp_path)
    SiameseNetwork.from_pretrained(PiisSettings(backbone=backbone)).save(tmp_path, ())
    for metadata in ({}, store.read_metadata(tmp_path / "piis.safetensors")):
        save_weights(torch.nn.Linear(2, 2), tmp_path / "piis.safetensors", **metadata)
        with pytest.raises(AGLError, match="another architecture"):
            Piis(tmp_path).encode(tiny.make_noise_images(1), "aerial")
