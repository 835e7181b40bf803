"""Whole models through `from_pytorch`, against eager PyTorch."""

import pytest
import torch
import tvm
from torch.utils import _pytree as pytree

import tvm_scatter as ts
from tests.models import MODELS

BY_NAME = {model.name: model for model in MODELS}


def convert(model):
    program = torch.export.export(
        model.build(), model.inputs(0), dynamic_shapes=model.dynamic_shapes
    )
    return ts.from_pytorch(program)[0]


def assert_matches_eager(run, model, seeds=(0, 1, 2)):
    """Outputs and inputs agree over several calls, so state and write-backs do too."""
    eager = model.build()
    for seed in seeds:
        ours, theirs = model.inputs(seed), model.inputs(seed)
        actual, expected = pytree.tree_leaves(run(*ours)), pytree.tree_leaves(eager(*theirs))
        torch.testing.assert_close([*actual, *ours], [*expected, *theirs], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_matches_eager(model, capfd):
    assert_matches_eager(ts.compile(convert(model)), model)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["gcn", "top_p"])
def test_builds_with_plain_tvm(name):
    model = BY_NAME[name]
    main = tvm.relax.VirtualMachine(tvm.compile(convert(model), "llvm"), tvm.cpu())["main"]

    def run(*inputs):
        return torch.from_dlpack(main(*(tvm.runtime.tensor(x.numpy()) for x in inputs)))

    assert_matches_eager(run, model)


@pytest.mark.parametrize(("nodes", "edges"), [(1, 0), (1, 1), (3, 0), (0, 0)])
def test_graphs_smaller_than_tracing_assumes(nodes, edges, compiled_gcn):
    inputs = torch.randn(nodes, 8), torch.zeros(2, edges, dtype=torch.int64)
    torch.testing.assert_close(compiled_gcn(*inputs), BY_NAME["gcn"].build()(*inputs))


def test_edge_to_a_missing_node(compiled_gcn):
    with pytest.raises(IndexError, match="7"):
        compiled_gcn(torch.randn(3, 8), torch.tensor([[7], [0]]))


@pytest.fixture(scope="module")
def compiled_gcn():
    return ts.compile(convert(BY_NAME["gcn"]))


def test_layers_share_the_work_on_their_edges():
    lines = ts.compile(convert(BY_NAME["gat"])).report
    assert sum("update into int64" in line for line in lines) == 1
