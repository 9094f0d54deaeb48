"""Any timm model as an encoder: its pooled features, before the classifier."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from agl_encoders.pretrained.base import LoadedModel
from agl_encoders.pretrained.checkpoints import (
    Checkpoint,
    download_hub_file,
    find_hub_checkpoint,
    find_local_checkpoint,
)
from agl_encoders.pretrained.preprocessing import PhotoFraming, Preprocessing
from agl_encoders.pretrained.versioned import VersionedEncoder
from agl_env.data.scene import IMAGE_CUE_KINDS
from agl_env.errors import AGLError

CONFIG_NAME = "config.json"
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # in timm's order of preference
FRAMING_MODES: dict[str, Any] = {"border": "longest", "squash": "squash"}  # by timm's crop_mode


class Timm(VersionedEncoder):
    """The `timm` encoder.

    Args:
        model: A name such as resnet18.a1_in1k, hf-hub:OWNER/REPO, or a directory.
        size: The input's side in pixels; by default the one that the model was trained at.
    """

    takes = IMAGE_CUE_KINDS

    def __init__(self, model: str = "", size: int | None = None) -> None:
        super().__init__(f"timm:{model}")
        self.model, self.size = model, size

    def fingerprint_of(self, kind: str) -> str:
        return super().fingerprint_of(kind) + (f"-{self.size}px" if self.size else "")

    @staticmethod
    def set_input_size(model: Any, size: int | None) -> Any:
        """Resample a ViT's position embedding in place, and return `model`. A CNN is unchanged."""
        if size and hasattr(model, "set_input_size"):
            model.set_input_size(img_size=(size, size))
        return model

    def locate_checkpoint(self) -> Checkpoint:
        if self.model.startswith("hf-hub:"):
            repo = self.model.removeprefix("hf-hub:")
            return find_hub_checkpoint(repo, CONFIG_NAME, WEIGHT_NAMES)
        if self.model and Path(self.model).expanduser().is_dir():
            return find_local_checkpoint(self.model, CONFIG_NAME, WEIGHT_NAMES)

        import timm

        names = timm.list_pretrained()
        valid_names = {*names, *(name.partition(".")[0] for name in names)}
        config = timm.get_pretrained_cfg(self.model) if self.model in valid_names else None
        if not config or not config.hf_hub_id:
            (example,) = get_close_matches(self.model, names, n=1) or ["resnet18.a1_in1k"]
            raise AGLError(
                f"encoder {self.name} is neither a directory nor a timm model with weights on the "
                f"Hub; use a name such as timm:{example} (see timm.list_pretrained()) or timm:DIR"
            )
        weight_names = [config.hf_hub_filename] if config.hf_hub_filename else WEIGHT_NAMES
        input_format = (config.input_size, config.mean, config.std, config.interpolation)
        name = f"{config.architecture}.{config.tag}".removesuffix(".None")
        weight_path = download_hub_file(config.hf_hub_id, weight_names)
        return Checkpoint(weight_path, settings=(name, input_format))

    def load_model(self, checkpoint: Checkpoint) -> LoadedModel:
        import timm

        name, overlay = f"local-dir:{checkpoint.weights.parent}", {}
        if not checkpoint.config:
            name, is_npz = checkpoint.settings[0], checkpoint.weights.suffix == ".npz"
            overlay = {"file": str(checkpoint.weights), "custom_load": is_npz}
        with _record_missing_keys() as missing_keys:
            model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
        # Some models are published without their last norm, whose initial values are not random.
        if required_keys := [key for key in missing_keys if not key.startswith("head.norm.")]:
            raise AGLError(
                f"{checkpoint.weights} lacks {min(required_keys)}; give the model's own weight file"
            )
        config = timm.data.resolve_model_data_config(model)
        size = (self.size, self.size) if self.size else config["input_size"][1:]
        framing = PhotoFraming(
            FRAMING_MODES.get(config["crop_mode"], "shortest"),
            config["crop_pct"],
            fill=[round(255 * value) for value in config["mean"]],
        )
        return LoadedModel(
            self.set_input_size(model, self.size),
            Preprocessing(size, config["mean"], config["std"], config["interpolation"]),
            partial(_encode_images, model),
            photo_framing=framing,
        )


@contextmanager
def _record_missing_keys() -> Generator[set[str]]:
    """Collect the `state_dict` keys that modules built and loaded in this block do not find.

    timm loads some families, such as DLA and Inception, with strict=False and only logs these.
    """
    missing_keys: set[str] = set()
    with ExitStack() as hooks:

        def add_load_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(record_keys))

        def record_keys(module: nn.Module, keys: Any) -> None:
            missing_keys.update(keys.missing_keys)

        register_hook = nn.modules.module.register_module_module_registration_hook
        hooks.enter_context(register_hook(add_load_hook))
        yield missing_keys


def _encode_images(model: Any, pixels: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(pixels), pre_logits=True)
