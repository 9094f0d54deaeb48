import pytest

import agl_encoders


@pytest.mark.parametrize(
    "name", ["Texture", "Clip", "OpenClip", "Timm", "Sat2Cap", "Piis", "UniGeo"]
)
def test_the_package_exports_each_encoder(name):
    assert getattr(agl_encoders, name).__name__ == name
    assert name in agl_encoders.__all__
