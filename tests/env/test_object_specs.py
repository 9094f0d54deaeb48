"""The spec and the code digest of a plugin that is defined in a script or a notebook."""

import os
import subprocess
import sys

import pytest

from agl_env.utils.object_specs import compute_code_digest, register_object

CELL = """
import numpy as np

SCALE = 2.0
action = 0

def helper(x):
    return x + 1

class Term:
    kinds = {"aerial", "drone", "text"}

    def __init__(self, weight: float = 0.5):
        super().__init__()
        self.weight, self.table = weight, np.arange(3)

    def __call__(self, transition):
        return SCALE * helper(transition.action) * ("x" in {"a", "b", "c"})
"""


def identify(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    term = namespace["Term"]()
    return register_object(term), compute_code_digest(term)


def test_another_process_computes_the_same_digests():
    imports = "from agl_env.utils.object_specs import compute_code_digest, register_object"
    script = f"{imports}\n{CELL}\nprint(register_object(Term()), compute_code_digest(Term()))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert tuple(output.split()) == identify(f"{imports}\n{CELL}")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("SCALE = 2.0", "\n\nSCALE = 2.0", (False, False)),
        ("action = 0", "action = 3", (False, False)),  # the term reads an attribute of that name
        ("SCALE = 2.0", "SCALE = 3.0", (True, False)),
        ("arange(3)", "arange(4)", (True, True)),
        ("x + 1", "x + 2", (False, True)),
    ],
)
def test_an_edit_changes_the_spec_or_the_code_digest_only_if_it_matters(old, new, expected):
    pairs = zip(identify(CELL), identify(CELL.replace(old, new)), strict=True)
    assert tuple(before != after for before, after in pairs) == expected
