"""Each use of something private in torch, with a test that fails if torch changes it."""

import re

import torch
from conftest import ROOT
from torch import nn

from chargpt import defect

TESTED = {
    "_weight_norm_interface",
    *("_foreach_lerp", "_foreach_lerp_", "_foreach_mul_", "_foreach_add_"),
    *("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"),
}


def test_no_other_private_name_is_used():
    source = "".join(
        p.read_text("utf-8") for p in (*ROOT.glob("chargpt/**/*.py"), *ROOT.glob("*.py"))
    )
    assert set(re.findall(r"\b(?:torch[\w.]*|F|nn|module)\.(_[a-z]\w*)", source)) == TESTED


def test_weight_norm_scales_each_row_to_its_length():
    rows, lengths = torch.randn(5, 7, requires_grad=True), torch.rand(5, 1)
    fused, norms = torch._weight_norm_interface(rows, lengths, 0)
    plain = lengths * nn.functional.normalize(rows)
    assert defect(fused, plain) < 1e-6 and defect(norms, rows.norm(dim=1, keepdim=True)) < 1e-6
    pull = torch.randn(5, 7)
    assert defect(*(torch.autograd.grad(y, rows, pull)[0] for y in (fused, plain))) < 1e-6


def test_foreach_operations_do_to_each_tensor_what_the_plain_ones_do():
    first, second = ([torch.randn(3), torch.randn(2, 2)] for _ in range(2))
    mixed = [a.lerp(b, 0.3) for a, b in zip(first, second, strict=True)]
    assert max(map(defect, torch._foreach_lerp(first, second, 0.3), mixed)) < 1e-6
    torch._foreach_lerp_(first, second, 0.3)
    torch._foreach_mul_(first, 2.0)
    torch._foreach_mul_(first, torch.tensor(3.0))
    torch._foreach_add_(first, second, alpha=-0.5)
    expected = [6 * a - 0.5 * b for a, b in zip(mixed, second, strict=True)]
    assert max(map(defect, first, expected)) < 1e-5


def test_a_module_keeps_its_parts_and_hooks_where_the_lean_twin_looks():
    norm = nn.BatchNorm1d(2)
    outer = nn.Sequential(norm)
    assert dict(outer._modules) == {"0": norm}
    assert norm._parameters["weight"] is norm.weight
    assert norm._buffers["running_mean"] is norm.running_mean
    assert not norm._forward_hooks and not norm._forward_pre_hooks
    norm.register_forward_hook(print)
    outer.register_forward_pre_hook(print)
    assert norm._forward_hooks and outer._forward_pre_hooks
