"""Encoders and matchers. The exports are imported on first access, so `Texture` needs no torch."""

from typing import TYPE_CHECKING

from agl_env.utils.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from agl_encoders.piis.encoder import Piis
    from agl_encoders.pretrained.clip import Clip, OpenClip
    from agl_encoders.pretrained.sat2cap import Sat2Cap
    from agl_encoders.pretrained.timm_encoder import Timm
    from agl_encoders.texture import Texture
    from agl_encoders.unigeo.model import UniGeo

__all__ = ["Clip", "OpenClip", "Piis", "Sat2Cap", "Texture", "Timm", "UniGeo"]

__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        "Clip": "agl_encoders.pretrained.clip",
        "OpenClip": "agl_encoders.pretrained.clip",
        "Piis": "agl_encoders.piis.encoder",
        "Sat2Cap": "agl_encoders.pretrained.sat2cap",
        "Texture": "agl_encoders.texture",
        "Timm": "agl_encoders.pretrained.timm_encoder",
        "UniGeo": "agl_encoders.unigeo.model",
    },
)
