"""The Gymnasium IDs. A change in an ID's behaviour increments its version."""

from typing import Any

import gymnasium as gym

ENTRY_POINT = "agl_env.envs.search_env:SearchEnv"
ENV_IDS = {
    "AGL/Synthetic-v0": "synthetic",
    "AGL/Raster-v0": "folder",
    "AGL/MASA-v0": "masa",
    "AGL/MMGAG-v0": "mmgag",
    "AGL/xBDPre-v0": "xbd-pre",
    "AGL/xBDDisaster-v0": "xbd-disaster",
    "AGL/SwissView100-v0": "swissview100",
    "AGL/SwissViewMonuments-v0": "swissview-monuments",
}


def register(env_id: str, dataset: Any = "folder", **defaults: Any) -> None:
    """Register an ID for `gym.make` and `gym.make_vec`.

    Args:
        env_id: The ID, such as "Mine/City-v0".
        dataset: A dataset name, a path, "module:Class" or a `Dataset`.
        **defaults: Defaults for any other argument of `SearchEnv`.
    """
    # max_episode_steps stays unset, since it would truncate episodes with a larger budget.
    gym.register(
        env_id,
        entry_point=ENTRY_POINT,
        vector_entry_point="agl_env.envs.vector_env:SearchVectorEnv",
        kwargs={"dataset": dataset, **defaults},
    )
