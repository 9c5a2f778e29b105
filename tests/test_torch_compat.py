"""Torch's private names live in two modules, and a change in their meaning is noticed."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import cnf
from cnf import _torch_compat

ROOT = Path(__file__).parents[1]
SOURCES = [
    path
    for package in ("cnf", "solvers")
    for path in sorted((ROOT / package).rglob("*.py"))
    if path.name != "_torch_compat.py"
]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def dotted_names(tree):
    """Every imported name and chain of attributes, and every string that could be a name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and str(node.value).isidentifier():
            yield f".{node.value}"


def private_torch_names(source):
    x = torch.ones(2, requires_grad=True)
    objects = [x, x.norm().grad_fn, nn.Linear(1, 1), torch.distributions.ExpTransform(1)]
    attributes = {name for each in objects for name in dir(each) if is_private(name)}
    attributes |= {"_forward_cls", "_orig_mod", "_current_level"}
    return {
        name
        for name in dotted_names(ast.parse(source))
        if re.match(r"(torch|distributed)(\.\w+)*\._[a-zA-Z]", name)
        or (name.rpartition(".")[2] in attributes and not re.fullmatch(r"self\.\w+", name))
        or re.search(r"^\.\w+Backward\d?$|^\.Backward$|\._saved_\w+$", name)
    }


def test_no_other_file_uses_a_private_name_of_torch():
    found = {
        path.relative_to(ROOT).as_posix(): names
        for path in SOURCES
        if (names := private_torch_names(path.read_text(encoding="utf-8")))
    }
    assert SOURCES
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._DisableAutocast()",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "tensor._version",
        "layer._forward_hooks",
        "getattr(node, '_saved_ord', None)",
        "node.name() == 'ReluBackward0'",
    ],
)
def test_the_search_finds_private_names(source):
    assert private_torch_names(source)


def test_autograd_still_has_every_name_that_is_looked_for():
    nodes = {name.partition("Backward")[0] for name in dir(torch._C._functions)}
    wanted = {*_torch_compat.KINKS, *_torch_compat.NORMS, *_torch_compat.FUSED_NORMALISATIONS}
    if "Aminmax" not in nodes:  # Torch 2.6 has no derivative of it.
        wanted.remove("Aminmax")
        with pytest.raises(RuntimeError, match="derivative for aten::aminmax is not implemented"):
            torch.ones(2, requires_grad=True).aminmax().min.backward()
    assert wanted <= nodes


@pytest.fixture
def first_use():
    _torch_compat.check_torch.cache_clear()


def test_a_torch_that_renames_relu_is_refused(first_use, monkeypatch):
    name = _torch_compat.operation_name
    monkeypatch.setattr(
        _torch_compat, "operation_name", lambda node: name(node).replace("Relu", "Rectifier")
    )
    network = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
    with pytest.raises(RuntimeError, match="cannot recognise ReLU as a kink"):
        cnf.CNF(lambda t, z: network(z), 2).score(torch.ones(3, 2))
    with pytest.raises(RuntimeError, match="cannot recognise ReLU as a kink"):
        cnf.JacobianOperator(network, torch.ones(2))


@pytest.mark.parametrize(
    ("function", "answer", "assumption"),
    [
        ("is_fused_normalisation", False, "a fused layer norm"),
        ("custom_function", None, "a custom autograd.Function"),
        ("is_forward_grad_enabled", True, "a custom autograd.Function"),
        ("is_once_differentiable", False, "once_differentiable"),
    ],
)
def test_other_silent_changes_are_refused(first_use, monkeypatch, function, answer, assumption):
    monkeypatch.setattr(_torch_compat, function, lambda *_: answer)
    with pytest.raises(RuntimeError, match=f"cannot recognise {assumption},"):
        cnf.laplacian(lambda x: x.sin().sum(-1), torch.ones(3, 2))


def test_the_check_is_blind_to_its_callers_modes(first_use):
    def refuse(tensor):
        raise AssertionError("the check saved a tensor in its caller's graph")

    with torch.autograd.graph.saved_tensors_hooks(refuse, refuse):
        _torch_compat.check_torch()
    _torch_compat.check_torch.cache_clear()
    with torch.inference_mode():
        assert cnf.laplacian(lambda x: x.square().sum(-1), torch.ones(1, 2)).item() == 4
