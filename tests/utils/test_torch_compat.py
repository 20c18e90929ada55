"""Each private name of torch is held to what its public API does."""

import ast
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bvd_torch._utils import torch_compat as compat


def nothing(*_):
    return None


def sgd():
    return optim.SGD(nn.Linear(1, 1).parameters(), 0.1)


def test_tensor_slots():
    layer, other = nn.BatchNorm1d(2), torch.ones(2)
    parameters, buffers = compat.tensor_slots(layer)
    assert list(parameters) == ["weight", "bias"]
    assert buffers["running_var"] is layer.running_var
    parameters["weight"] = other
    assert layer.weight is other


def test_child_slots():
    layer = nn.ReLU()
    assert compat.child_slots(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_is_registry():
    layer, optimizer = nn.ReLU(), sgd()
    handles = layer.register_forward_hook(nothing), optimizer.register_step_post_hook(nothing)
    for holder, handle in zip((layer, optimizer), handles, strict=True):
        (name,) = [name for name, held in vars(holder).items() if held is handle.hooks_dict_ref()]
        assert compat.is_registry(name)
    assert not compat.is_registry("hook_scale")
    assert compat.is_registry(next(name for name, held in vars(layer).items() if held is compat.child_slots(layer)))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.layer = 2, nn.Linear(1, 1)

    def forward(self, x):
        return self.layer(x) * self.scale


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_module_attributes():
    first, second = Scaled(), Scaled()
    for module in (first, second):
        module.register_forward_hook(nothing)
    found = compat.module_attributes(first)
    assert found["scale"] == 2
    assert found["layer"] is first.layer
    assert nothing in found.values()
    assert found.keys() == compat.module_attributes(second).keys()
    assert compat.module_attributes(torch.jit.script(Scaled()))["scale"] == 2
    assert "layer" in compat.module_attributes(torch.jit.trace(Scaled(), torch.ones(1)))


def test_uncompiled():
    layer = nn.ReLU()
    assert compat.uncompiled(torch.compile(layer, backend="eager")) is compat.uncompiled(layer) is layer


def assert_notices(has_hooks, register):
    assert not has_hooks()
    with register(nothing):
        assert has_hooks()


def test_has_forward_hooks():
    layer, shared = nn.ReLU(), nn.modules.module
    own = layer.register_forward_hook, layer.register_forward_pre_hook
    for register in (*own, shared.register_module_forward_hook, shared.register_module_forward_pre_hook):
        assert_notices(lambda: compat.has_forward_hooks(layer), register)


def test_has_backward_hooks():
    layer, shared = nn.ReLU(), nn.modules.module
    own = layer.register_full_backward_hook, layer.register_full_backward_pre_hook
    for register in (*own, shared.register_module_full_backward_hook, shared.register_module_full_backward_pre_hook):
        assert_notices(lambda: compat.has_backward_hooks(layer), register)


def test_gradient_hooks():
    tensor = torch.ones(1, requires_grad=True)
    for register in (tensor.register_hook, tensor.register_post_accumulate_grad_hook):
        assert_notices(lambda: compat.gradient_hooks(tensor) == [nothing], register)


def test_has_step_hooks():
    optimizer = sgd()
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        assert_notices(lambda: compat.has_step_hooks(optimizer), register)


def test_has_global_step_hooks():
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        assert_notices(compat.has_global_step_hooks, register)


def test_allow_eager_steps():
    """torch warns only on a GPU, so its source must read the attribute that is set."""
    optimizer = optim.Adam([{"params": nn.Linear(1, 1).parameters(), "capturable": True}])
    vars(optimizer).clear()
    compat.allow_eager_steps(optimizer)
    (name,) = vars(optimizer)
    assert re.search(rf'not getattr\(self, "{name}", False\)', inspect.getsource(optim.Optimizer))


def test_inner_schedulers():
    optimizer = sgd()
    inner = [schedulers.LinearLR(optimizer), schedulers.StepLR(optimizer, 1)]
    with warnings.catch_warnings(action="ignore"):
        for outer in (schedulers.SequentialLR(optimizer, inner, [2]), schedulers.ChainedScheduler(inner)):
            assert compat.inner_schedulers(outer) == inner
    assert compat.inner_schedulers(inner[0]) == []


def test_is_convolution():
    layers = nn.Conv1d(1, 1, 1), nn.ConvTranspose3d(1, 1, 1), nn.Linear(1, 1)
    assert list(map(compat.is_convolution, layers)) == [True, True, False]


def test_write_count():
    tensor = torch.ones(2)
    before = compat.write_count(tensor)
    tensor[0] = 3
    assert compat.write_count(tensor) > before
    with torch.inference_mode():
        assert compat.write_count(torch.ones(2)) == 0


def test_outside_vmap():
    stacked, seen = torch.ones(3, 2, requires_grad=True), []
    torch.func.vmap(lambda row: seen.append(compat.outside_vmap(row)) or row)(stacked)
    assert seen[0].shape == (3, 2)
    assert seen[0].requires_grad


def test_each_function_has_a_test():
    functions = [name for name, f in inspect.getmembers(compat, inspect.isfunction) if f.__module__ == compat.__name__]
    assert [name for name in functions if f"test_{name}" not in globals()] == []


def test_no_other_file_uses_a_private_name_of_torch():
    optimizer = sgd()
    holders = nn.Linear(1, 1), nn.modules.module, torch.ones(1), optimizer, schedulers.LinearLR(optimizer), torch
    private = {name for holder in holders for name in dir(holder) if re.match("_[a-zA-Z]", name)}
    private |= {"_orig_mod", "_schedulers", "_ConvNd"}
    sources = {path: path.read_text(encoding="utf-8") for path in Path(compat.__file__).parents[1].rglob("*.py")}
    found = [
        f"{path.name}:{node.lineno} {node.attr}"
        for path, source in sources.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
        if path.name != "torch_compat.py" and f"def {node.attr}(" not in source
    ]
    assert found == []
