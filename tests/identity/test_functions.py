"""Whose code it is, in each way of installing a package, and which edits change it."""

import argparse
import importlib
import operator
import sys
import types

import pytest
import torch

import bvd_torch as bvd
from bvd_torch.identity import is_library_file, is_user_code
from bvd_torch.identity.functions import code_digest


def test_libraries_are_told_from_scripts():
    class Mine(torch.nn.Linear):
        pass

    libraries = [dict, operator.itemgetter, argparse.Namespace, sys, torch.nn.functional.relu, torch.Generator, bvd.Net]
    assert not any(map(is_user_code, [*libraries, torch.nn, torch.ops, torch.backends.cudnn]))
    assert all(map(is_user_code, [Mine, lambda: 0, eval("lambda: 0"), types.ModuleType("config")]))


@pytest.mark.parametrize(("package", "recorded", "mine"), [("targeted", True, False), ("my_project", False, True)])
def test_a_package_outside_site_packages_is_a_library_if_an_installer_put_it_there(
    package, recorded, mine, tmp_path, monkeypatch
):
    (tmp_path / package).mkdir()  # a namespace package
    (tmp_path / package / "layers.py").write_text("class Layer:\n    def forward(self): ...")
    (tmp_path / "other-1.0.dist-info").mkdir()
    (tmp_path / "other-1.0.dist-info/RECORD").write_text(f"other.py,,\n{f'{package}/layers.py,,' * recorded}")
    monkeypatch.syspath_prepend(tmp_path)
    layers = importlib.import_module(f"{package}.layers")
    found = [is_user_code(code) for code in (sys.modules[package], layers, layers.Layer, layers.Layer.forward)]
    assert found == [mine] * 4


def test_a_checkout_of_a_framework_is_a_library_but_a_folder_of_its_name_is_not(tmp_path):
    for package in ("src/sklearn", "project", "project/lightning"):
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package / "__init__.py").touch()
    assert is_library_file(str(tmp_path / "src/sklearn/base.py"))
    assert not is_library_file(str(tmp_path / "project/lightning/module.py"))
    assert not is_library_file(str(tmp_path / "torch/train.py"))


@pytest.mark.parametrize("edit", ["# A comment.\n    class", "class"])
def test_a_comment_or_docstring_of_a_class_in_a_function_is_no_change(edit):
    """From Python 3.13, the body of a class holds its line number."""

    def digest(text):
        return code_digest(compile(text, "train.py", "exec").co_consts[0])

    plain = "def model():\n    class Model:\n        gain = 2\n    return Model"
    assert digest(plain.replace("class", edit).replace("gain", '"Doc."\n        gain')) == digest(plain)
    assert digest(plain.replace("2", "3")) != digest(plain)
