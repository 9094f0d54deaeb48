"""Active geo-localization environments: scenes, tasks, a batched simulator and Gymnasium APIs.

Importing this package registers the `AGL/...` IDs. It does not import torch.
"""

from typing import TYPE_CHECKING

from agl_env.envs.registration import ENV_IDS, register
from agl_env.errors import AGLError
from agl_env.utils.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from agl_env.core.grid import STOP_ACTION, Action
    from agl_env.data.datasets.catalog import open_dataset
    from agl_env.data.raster import Raster
    from agl_env.data.scene import Cue, Scene
    from agl_env.envs.search_env import SearchEnv
    from agl_env.envs.vector_env import SearchVectorEnv
    from agl_env.interfaces import Dataset, Encoder, Matcher
    from agl_env.rewards import Transition

__all__ = [
    "ENV_IDS",
    "STOP_ACTION",
    "AGLError",
    "Action",
    "Cue",
    "Dataset",
    "Encoder",
    "Matcher",
    "Raster",
    "Scene",
    "SearchEnv",
    "SearchVectorEnv",
    "Transition",
    "open_dataset",
    "register",
]

__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        "STOP_ACTION": "agl_env.core.grid",
        "Action": "agl_env.core.grid",
        "Cue": "agl_env.data.scene",
        "Dataset": "agl_env.interfaces",
        "Encoder": "agl_env.interfaces",
        "Matcher": "agl_env.interfaces",
        "Raster": "agl_env.data.raster",
        "Scene": "agl_env.data.scene",
        "SearchEnv": "agl_env.envs.search_env",
        "SearchVectorEnv": "agl_env.envs.vector_env",
        "Transition": "agl_env.rewards",
        "open_dataset": "agl_env.data.datasets.catalog",
    },
)

for _env_id, _dataset in ENV_IDS.items():
    register(_env_id, _dataset)
