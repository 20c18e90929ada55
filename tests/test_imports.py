"""Imports point only towards lower layers, and heavy libraries load where they are used."""

import ast
import importlib.util
import json
from pathlib import Path

import pytest

import bvd_torch as bvd

PACKAGE = Path(bvd.__file__).parent

# Each may import only from those before it.
LAYERS = [
    *("_version", "_utils", "identity", "decompose", "metrics", "data", "datasets", "plans", "models"),
    *("fused", "results", "training", "learners", "measuring", "evaluating", "report", "sweeps", "cli", "__main__"),
]
HEAVY = {"pandas", "matplotlib", "sklearn", "scipy", "torchvision", "safetensors", "mnist1d"}
HEAVY |= {"numba", "triton", "torchmetrics", "dask", "distributed"}


def imports_of(path):
    """The dotted name of everything imported, inside functions and for type checking too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(path):
    layer = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    allowed = LAYERS[: layer + 1]
    return [name for name in imports_of(path) if name.startswith("bvd_torch.") and name.split(".")[1] not in allowed]


def test_imports_point_only_towards_lower_layers():
    paths = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    assert {path: names for path in paths if (names := upward_imports(path))} == {}


@pytest.mark.parametrize(
    ("importers", "forbidden"),
    [
        ("results/analysis.py", "results.run."),
        *((f"sweeps/{name}.py", "report.") for name in ("store", "folder", "shards", "locks", "comparison")),
    ],
)
def test_neighbours_stay_apart(importers, forbidden):
    names = [name for path in PACKAGE.glob(importers) for name in imports_of(path)]
    assert names
    assert [name for name in names if name.startswith(f"bvd_torch.{forbidden}")] == []


LOADING = """
import json
import bvd_torch as bvd
loaded = {"package": list(sys.modules)}
import torch
loaded["torch"] = list(sys.modules)
bvd.Run
loaded["Run"] = list(sys.modules)
for name in set(bvd.__all__) - {"metrics"}:
    getattr(bvd, name)
loaded["everything"] = list(sys.modules)
print(json.dumps(loaded))
"""


@pytest.mark.slow
def test_a_name_loads_only_what_it_needs(python):
    loaded = {step: set(names) for step, names in json.loads(python(LOADING)).items()}
    assert not loaded["package"] & {"torch", "numpy"}
    assert not loaded["Run"] & {"bvd_torch.training", "bvd_torch.learners"}
    assert {"bvd_torch.training", "bvd_torch.sweeps"} <= loaded["everything"]
    assert not (loaded["everything"] - loaded["torch"]) & HEAVY
