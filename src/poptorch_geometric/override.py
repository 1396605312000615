"""While a model is captured, and only then, PyG's dynamic functions give way to static ones."""

import contextlib
import sys
from unittest import mock

import torch
from torch_geometric import experimental, nn

import poptorch
from poptorch_geometric import _layers, ops
from tremula._torch.old_names import restore_tracer_names
from tremula.capture.extensions import SEARCHES

_SEARCHES = {name: getattr(ops, name) for name in SEARCHES}
_LIBRARIES = ("torch_geometric.nn", "torch_cluster")
_active: list[contextlib.ExitStack] = []


def register() -> None:
    restore_tracer_names()
    poptorch.registerPreCompileHook(_begin)
    poptorch.registerPostCompileHook(lambda: _active.pop().close() if _active else None)


def _begin() -> None:
    _active.append(stack := contextlib.ExitStack())
    stack.enter_context(experimental.experimental_mode("disable_dynamic_shapes"))
    patches: list[tuple[object, str, object]] = [
        (nn.aggr.Aggregation, "assert_sorted_index", lambda *_: None),
        (nn.ClusterGCNConv, "forward", _layers.cluster_gcn_conv),
        (nn.HeteroLinear, "forward", _layers.hetero_linear),
        (nn.InstanceNorm, "forward", _layers.keeping_buffers(nn.InstanceNorm.forward)),
        (nn.MFConv, "forward", _layers.mf_conv),
    ]
    for path, module in list(sys.modules.items()):
        if path.startswith(_LIBRARIES):
            searches = _SEARCHES | (
                {"nearest": poptorch.nearest} if path == "torch_cluster" else {}
            )
            patches += [
                (module, name, search)
                for name, search in searches.items()
                if callable(vars(module).get(name))
            ]
    if hasattr(torch.ops.pyg, "knn"):
        patches.append((torch.ops.pyg, "knn", _layers.knn_by_offsets))
        patches += [
            (module, "index2ptr", _layers.GraphNumbers)
            for module in (nn.conv.edge_conv, nn.conv.gravnet_conv, nn.conv.x_conv)
            if hasattr(module, "index2ptr")
        ]
    for owner, name, replacement in patches:
        stack.enter_context(mock.patch.object(owner, name, replacement))
