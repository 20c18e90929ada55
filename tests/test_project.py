"""The manual, the docstrings, the wheel and the scripts."""

import doctest
import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import bvd_torch as bvd

ROOT = Path(__file__).parents[1]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# These pages' examples compile a kernel, start processes or import Lightning.
SLOW_PAGES = {"README.md", "docs/guide.md", "docs/learners.md", "docs/nets.md", "docs/runs.md"}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)


def anchors_of(page):
    """List the anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            assert anchor in anchors_of(target)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] if page in SLOW_PAGES else []) for page in PAGES if examples_of(page)],
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for code in examples_of(page):
        exec(compile(code, page, "exec"), scope)


def test_the_api_page_names_everything_public():
    listed = re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", text_of("docs/api.md"))))
    assert {*bvd.__all__, *bvd.datasets.__all__, *bvd.models.__all__} - set(listed) == set()


@pytest.mark.slow
def test_the_docstring_examples():
    names = [found.name for found in pkgutil.walk_packages(bvd.__path__, "bvd_torch.")]
    modules = [importlib.import_module(name) for name in names if ".triton." not in name]  # Triton is for Linux only
    results = [doctest.testmod(module, extraglobs={"torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout_and_its_help_is_quick(tmp_path, python):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "bvd_torch", source / "bvd_torch")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/bvd_torch/py.typed").exists()
    assert "bvd = bvd_torch.cli:main" in next(tmp_path.glob("site/*.dist-info/entry_points.txt")).read_text()
    command = [sys.executable, "-X", "importtime", "-m", "bvd_torch", "demo", "--help"]
    done = subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True, check=True)
    assert "--device" in done.stdout
    assert not re.findall(r"\| +(pandas|matplotlib|sklearn|scipy|torchvision|safetensors|mnist1d)$", done.stderr, re.M)


@pytest.fixture
def checkout(tmp_path):
    """Put the real scripts beside a stand-in package, with a pip that notes its calls and can be made to die."""
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    (root / "pyproject.toml").write_text("")
    (root / "bvd_torch.py").write_text("import os, sys; print(sys.prefix, os.getcwd(), sys.argv[1:], sep='|')")
    (root / "venv.py").write_text(
        "import os, sys; sys.path.pop(0); import venv\n"
        "venv.create(sys.argv[1], symlinks=True); open(sys.argv[1] + '/bin/pip', 'w')"
    )
    (root / "pip.py").write_text(
        "import os, sys; open('calls', 'a').write(sys.argv[-1] + ' ')\n"
        "if 'DIE' in os.environ: open(sys.prefix + '/lib/half', 'w'); os.kill(os.getppid(), 9)"
    )

    def run(**variables):
        environment = {k: v for k, v in os.environ.items() if k not in ("BVD_PYTHON", "PYTHONPATH")} | variables
        command = [sys.executable, root / "scripts/bvd", "demo"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return root, run


@pytest.mark.slow
def test_the_scripts_install_once_and_repair_an_interrupted_install(checkout):
    root, run = checkout
    assert run(DIE="1").returncode == -9
    assert (root / ".venv/lib/half").exists()

    for _ in range(2):
        assert run().stdout.strip().split("|") == [str(root / ".venv"), str(root.parent), "['demo']"]
    assert (root / "calls").read_text() == ".[cluster] " * 2
    assert not (root / ".venv/lib/half").exists()

    (root / "pyproject.toml").write_text("# changed")
    assert run().returncode == 0
    assert (root / "calls").read_text() == ".[cluster] " * 3


@pytest.mark.slow
def test_the_scripts_use_a_named_interpreter_as_it_is(checkout):
    root, run = checkout
    assert run(BVD_PYTHON=sys.executable).stdout.startswith(sys.prefix)
    assert not (root / ".venv").exists()
    assert "BVD_PYTHON must name" in run(BVD_PYTHON="no-such-python").stderr
