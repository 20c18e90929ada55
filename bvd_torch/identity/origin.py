"""Whether code is the user's own, or belongs to an installed library."""

from __future__ import annotations

import importlib.util
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType

# Researchers install their own projects with ``pip install -e`` too, so an editable install counts as the user's
# code unless it is one of these.
_FRAMEWORKS = frozenset(
    (
        *("bvd_torch", "torch", "torchvision", "torchaudio", "torchmetrics", "numpy", "scipy", "pandas", "sklearn"),
        *("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "accelerate", "timm"),
        *("xgboost", "lightgbm", "catboost", "dask", "distributed", "tqdm", "wandb"),
    )
)


def is_user_code(code: FunctionType | type | ModuleType) -> bool:
    """Tell whether a function, class or module was defined in a script, a notebook or a project of the user's."""
    if isinstance(code, FunctionType):
        return not is_library_file(code.__code__.co_filename)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    if file := vars(module).get("__file__"):
        return not is_library_file(file)
    if (package := module.__name__.partition(".")[0]) in sys.stdlib_module_names:
        return False
    if package != module.__name__ and package in sys.modules:  # such as a part of an extension module
        return is_user_code(sys.modules[package])
    # A namespace package has folders. A module with neither file nor folder was made at run time.
    return not any(is_library_file(f"{folder}/__init__.py") for folder in vars(module).get("__path__", ()))


def is_user_package(name: str) -> bool:
    """Tell whether a top-level package or module is the user's, without importing it."""
    if isinstance(module := sys.modules.get(name), ModuleType):
        return is_user_code(module)
    spec = None if name in sys.stdlib_module_names else importlib.util.find_spec(name)
    if spec is None:
        return False
    files = [spec.origin] if spec.origin else [f"{path}/__init__.py" for path in spec.submodule_search_locations or ()]
    return not any(map(is_library_file, files))


@lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    """Tell whether a source file is Python's own, or was put in place by an installer, into whichever folder."""
    if file.startswith("<"):
        return file.startswith("<frozen")
    path = Path(file)
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    if any(folder.name in _FRAMEWORKS and _is_top_level_package(folder) for folder in path.parents):
        return True
    return any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


def _is_top_level_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists() and not (folder.parent / "__init__.py").exists()


@lru_cache(maxsize=1024)
def _installed_in(folder: Path) -> frozenset[str]:
    """List the packages and modules that installers have recorded in a folder, as ``pip install --target`` does."""
    records = (record.read_text(encoding="utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(line.split(",")[0].split("/")[0] for record in records for line in record.splitlines())
