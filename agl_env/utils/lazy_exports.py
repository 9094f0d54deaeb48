"""Package exports that are imported on first access (PEP 562)."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def create_lazy_exports(
    package: str, exports: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Create a package's module-level `__getattr__` and `__dir__`.

    Args:
        package: The package's `__name__`.
        exports: Exported name -> the module that defines it.
    """

    def get_attribute(name: str) -> Any:
        if name not in exports:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(exports[name]), name)

    def list_attributes() -> list[str]:
        return sorted({*vars(sys.modules[package]), *exports})

    return get_attribute, list_attributes
