"""A reader for .npy files that hold a pickled dict of arrays. It executes no pickled code."""

import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.lib import format as npy_format

from agl_env.data.io.files import get_file_signature
from agl_env.errors import AGLError

MAX_BYTES = 2 << 30


class _DtypeProxy:
    """Replaces np.dtype, whose `__setstate__` would trust the pickled state."""

    def __init__(self, type_code: str, *flags: bool) -> None:
        self.type_code, self.byte_order = type_code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _ArrayProxy:
    """Replaces np.ndarray, and records the pickled state."""

    state: tuple[Any, ...]

    def __init__(self, *ignored: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def build_value(self) -> Any:
        """Return a float array, or the object that np.save wrapped in a 0-d array."""
        shape, dtype, is_fortran, data = self.state[-4:]
        if dtype.type_code.startswith("O") and shape == ():
            return data[0]
        if dtype.type_code not in ("f2", "f4", "f8"):
            raise ValueError(f"it holds an array of {dtype.type_code}, not of floats")
        flat = np.frombuffer(data, np.dtype(dtype.type_code).newbyteorder(dtype.byte_order))
        return flat.reshape(shape, order="F" if is_fortran else "C")


class _RestrictedUnpickler(pickle.Unpickler):
    PROXIES: ClassVar[dict[tuple[str, str], type]] = {
        ("numpy", "dtype"): _DtypeProxy,
        ("numpy", "ndarray"): _ArrayProxy,
        ("numpy.core.multiarray", "_reconstruct"): _ArrayProxy,
        ("numpy._core.multiarray", "_reconstruct"): _ArrayProxy,
        ("collections", "OrderedDict"): dict,
    }

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in self.PROXIES:
            raise ValueError(f"it references {module}.{name}, which was not run")
        return self.PROXIES[module, name]


def read_npy(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """Read a plain array, memory-mapped, or a pickled dict of float arrays.

    Raises:
        AGLError: If the file is damaged, holds anything else, or exceeds `MAX_BYTES`.
    """
    if get_file_signature(path).size > MAX_BYTES:
        raise AGLError(f"{path} is over the limit of {MAX_BYTES >> 30} GB; split it")
    try:
        with path.open("rb") as stream:
            if npy_format.read_magic(stream) == (1, 0):
                *_, dtype = npy_format.read_array_header_1_0(stream)
            else:
                *_, dtype = npy_format.read_array_header_2_0(stream)
            if not dtype.hasobject:
                return np.load(path, mmap_mode="r")  # checks the declared size against the file's
            content = _RestrictedUnpickler(stream).load().build_value()
        if not isinstance(content, dict) or any(
            type(v) is not _ArrayProxy for v in content.values()
        ):
            raise ValueError("it is not a dict of arrays")
        arrays = {str(key): proxy.build_value() for key, proxy in content.items()}
        if sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
            raise ValueError(f"its arrays are over the limit of {MAX_BYTES >> 30} GB")
        return arrays
    except Exception as error:  # a damaged pickle can raise almost any exception type
        raise AGLError(
            f"cannot import {path}: {' '.join(str(error).split())}; expected a .npy file that "
            "holds a NumPy array or a dict of arrays"
        ) from error
