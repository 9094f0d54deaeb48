"""The disk cache of evidence tables, for matchers that implement `EvidenceFingerprinted`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from agl_env import store
from agl_env.features.cache_entries import acquire_cache_lock, read_cache_entry, write_cache_entry
from agl_env.interfaces import Matcher, get_evidence_fingerprint
from agl_env.plugins import compute_plugin_digest

EVIDENCE_DIRECTORY, EVIDENCE_KEY = "evidence", "evidence"  # stored names


def compute_matcher_key(matcher: Matcher, kinds: Sequence[str]) -> str | None:
    """Digest `matcher.compare` for these cue `kinds`; None if the evidence must not be cached."""
    fingerprints = [get_evidence_fingerprint(matcher, kind) for kind in kinds]
    if not all(fingerprints):
        return None
    return store.compute_digest(kinds, fingerprints, compute_plugin_digest("matcher", matcher))


def load_evidence_table(key: str, compute_table: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the table that is cached under `key`, computing it if it is missing or damaged.

    Of several processes that request one table together, one computes it and the others wait.
    """
    name = Path(EVIDENCE_DIRECTORY, f"{key}.safetensors")
    if (table := _read_table(name)) is not None:
        return table
    with acquire_cache_lock(Path(EVIDENCE_DIRECTORY, "locks", f"{key}.lock")):
        if (table := _read_table(name)) is None:
            table = compute_table()
            write_cache_entry(name, {EVIDENCE_KEY: table})
        return table


def _read_table(name: Path) -> np.ndarray | None:
    entry = read_cache_entry(name)
    return None if entry is None else entry[0].get(EVIDENCE_KEY)
