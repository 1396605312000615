"""Ir: a program, as a main graph and the graphs that it calls."""

import inspect
import os
import typing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from popart._internal import dot
from popart._internal import ir as _ir
from popxl.graph import Graph
from popxl.module import Module
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output


class Ir:
    """``replication`` is the number of replicas, or ``"popdist"`` to take it from the launcher."""

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._pb_ir = _ir.Ir()
        self._pb_ir.front = self
        options = self._pb_ir.options
        options.enableInplaceAmbiguityChecking = True
        if folder := os.environ.get("POPXL_CACHE_DIR"):
            options.enableEngineCaching, options.cachePath = True, folder
        self._use_popdist = replication == "popdist"
        if replication == "popdist":
            import popdist.popart

            popdist.popart.configureSessionOptions(options)
        else:
            self.replication_factor = replication

    @classmethod
    def _from_pb(cls, pb_ir: _ir.Ir) -> "Ir":
        return pb_ir.front

    @property
    def id(self) -> int:
        return self._pb_ir.id

    @property
    def main_graph(self) -> Graph:
        return Graph._from_pb(self._pb_ir.getMainGraph())

    def create_empty_graph(self, name: str | None = None) -> Graph:
        return Graph._from_pb(self._pb_ir.new_graph((name or "graph").replace(".<locals>", "")))

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Call ``fn`` once, and record its operators. What it returns are the graph's outputs.

        Each Tensor or TensorSpec among the arguments, or in a list of them, becomes an input. Other
        arguments are fixed. A parameter that is annotated ``TensorByRef`` is passed by reference.
        """
        is_module = isinstance(fn, Module)
        if not is_module and not (callable(fn) and hasattr(fn, "__qualname__")):
            raise TypeError("`fn` must be a function, or an instance of a popxl.Module.")
        signature = inspect.signature(fn.build if isinstance(fn, Module) else fn)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(
                f"The arguments do not match the signature of `fn`: {error}"
            ) from error
        bound.apply_defaults()

        with self.create_empty_graph((type(fn) if is_module else fn).__qualname__) as graph:
            for name, argument in bound.arguments.items():
                bound.arguments[name] = _as_inputs(signature.parameters[name], argument)
            returned = fn(*bound.args, **bound.kwargs)
            several = isinstance(returned, Iterable)
            outputs = [] if returned is None else list(returned) if several else [returned]
            if not all(isinstance(output, Tensor) for output in outputs):
                raise ValueError(
                    "Output of subgraph must be None, a Tensor or an iterable of Tensors, not "
                    f"{returned!r}."
                )
            for output in outputs:
                graph_output(output)
        return graph

    def dot_checkpoint(self, check: str, save_dir: str | os.PathLike[str] | None = None) -> None:
        """Draw the graphs as they are now, in ``{check}.dot``."""
        options = self._pb_ir.options
        if save_dir is not None:
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            options.logDir = os.fspath(save_dir)
        if "POPART_DOT_CHECKS" not in os.environ and not options.dotChecks:
            options.dotChecks = {"ALL"}
        dot.checkpoint(self._pb_ir, check)

    def get_all_h2d_streams(self) -> set[Any]:
        """Those that the program loads from."""
        return {Tensor._from_pb_tensor(t)._stream for t in self._pb_ir.streams(stores=False)}

    def get_all_d2h_streams(self) -> set[Any]:
        """Those that the program stores to."""
        return {Tensor._from_pb_tensor(t)._stream for t in self._pb_ir.streams(stores=True)}

    @property
    def num_host_transfers(self) -> int:
        """How many items each stream's array holds for each replica. It repeats nothing itself."""
        return self._pb_ir.host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        self._pb_ir.host_transfers = _count("num_host_transfers", value)

    @property
    def replication_factor(self) -> int:
        """The replicas of all instances."""
        return self._pb_ir.options.getGlobalReplicationFactor()

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        if self._pb_ir.prepared:
            raise RuntimeError(f"{self} has a session, so its replication_factor cannot change.")
        options = self._pb_ir.options
        options.replicatedGraphCount = _count("replication_factor", value)
        options.enableReplicatedGraphs = value > 1

    @property
    def instance_replication_factor(self) -> int:
        """The replicas of this process."""
        return self._pb_ir.options.replicatedGraphCount

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups whose members lie ``stride`` apart. By default they are as large as can be."""
        return ReplicaGrouping._from_params(self, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        """``assignment`` has each replica's group."""
        return ReplicaGrouping._from_assignment(self, assignment)

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


def _as_inputs(parameter: inspect.Parameter, argument: Any) -> Any:
    note = parameter.annotation
    by_ref = TensorByRef in (note, *typing.get_args(note)) or "TensorByRef" in str(note)

    def as_input(name: str, like: Tensor | TensorSpec) -> Tensor:
        return graph_input(like.shape, like.dtype, name, by_ref, like.meta_shape)

    if isinstance(argument, Tensor | TensorSpec):
        return as_input(parameter.name, argument)
    if isinstance(argument, tuple | list):
        items = {f"{parameter.name}_{index}": item for index, item in enumerate(argument)}
    else:
        items = argument if parameter.kind is parameter.VAR_KEYWORD else {}
    tensors = [isinstance(item, Tensor | TensorSpec) for item in items.values()]
    if not any(tensors):
        return argument
    if not all(tensors):
        raise TypeError(f"`{parameter.name}` can't contain a mixture of Tensors and other types.")
    inputs = {name: as_input(name, item) for name, item in items.items()}
    return inputs if isinstance(argument, dict) else list(inputs.values())
