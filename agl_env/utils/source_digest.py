"""Digests of user source code, which invalidate stored results when the code is edited."""

import ast
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from agl_env.store import compute_digest

OWN_PACKAGES = ("agl_env", "agl_agents", "agl_encoders", "agl_experiments")
INSTALLATION_DIRECTORIES = ("site-packages", "dist-packages")


def compute_module_digest(module_name: str) -> str | None:
    """Digest the source of an imported module and of the local modules that it imports.

    Imports are followed transitively within the module's `sys.path` entry; for an installed
    distribution, within its top-level package. Paths and line endings do not affect the digest.

    Args:
        module_name: A key of `sys.modules`.

    Returns:
        The digest, or None for this suite, the standard library and modules without a `.py` file.
    """
    top_level = module_name.partition(".")[0]
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    is_library = top_level in OWN_PACKAGES or top_level in sys.stdlib_module_names
    if is_library or path.suffix != ".py" or not path.is_file():
        return None
    root = path.parents[module_name.count(".") + (path.stem == "__init__")]
    is_installed = root.name in INSTALLATION_DIRECTORIES

    sources: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (path := pending.pop()) in sources:
            continue
        sources[path] = path.read_bytes().replace(b"\r\n", b"\n")
        for parts in _list_imports(sources[path], path.parent.relative_to(root).parts):
            if parts[0] == top_level or not (is_installed or parts[0] in OWN_PACKAGES):
                pending += _find_module_files(root, parts)
    return compute_digest(sorted(sources.values()))


@lru_cache(maxsize=256)
def _list_imports(source: bytes, package: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return the absolute dotted names, as tuples, that any import statement in `source` names."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a module that is imported only conditionally need not be valid
        return []
    names: list[tuple[str, ...]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else ()
            names += [(*parent, *module, alias.name) for alias in node.names]
    return names


def _find_module_files(root: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """Yield the source file of each prefix of a dotted name, without importing anything."""
    for part in parts:
        yield from filter(Path.is_file, (root / f"{part}.py", root / part / "__init__.py"))
        root /= part
