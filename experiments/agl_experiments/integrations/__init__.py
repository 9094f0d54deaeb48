"""Optional libraries: W&B and MLflow tracking, and Minari datasets. Each is imported on use."""

from typing import TYPE_CHECKING

from agl_env.utils.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from agl_experiments.integrations.minari_export import export_episodes

__all__ = ["export_episodes"]

__getattr__, __dir__ = create_lazy_exports(
    __name__, {"export_episodes": "agl_experiments.integrations.minari_export"}
)
