"""One graph under construction: its nodes, names, scopes and inferred shapes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from popart._builder.files import StoredModel
from popart._dialect import building_dialect
from popart._errors import popart_exception, translated
from popart._logging import getLogger
from tremula.errors import TremulaError
from tremula.onnx import Inference, initializers, ordered, reads
from tremula.onnx.internal import domain_of, opsets_of

DEFAULT_OPSET = 10
_LOWEST_IR_VERSION = 4
_FLOAT_DATA_TAG = bytes([onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])

Names = str | Iterable[str]


def _static_shape(info: onnx.ValueInfoProto) -> list[int] | None:
    declared = info.type.tensor_type
    known = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in declared.shape.dim)
    if known and declared.HasField("shape") and declared.elem_type:
        return [dim.dim_value for dim in declared.shape.dim]
    return None


def initializer_of(name: str, array: np.ndarray) -> onnx.TensorProto:
    """Programs read float32 weights from ``float_data``, where the SDK puts them."""
    tensor = numpy_helper.from_array(array, name)
    if tensor.data_type != onnx.TensorProto.FLOAT or not 0 < array.nbytes < 2**31 - 2**10:
        return tensor
    # Packed floats are encoded just as raw_data is, but for the tag. Filling the field is slow.
    encoded = onnx.TensorProto(raw_data=tensor.raw_data).SerializeToString()
    tensor.ClearField("raw_data")
    tensor.MergeFromString(_FLOAT_DATA_TAG + encoded[1:])
    return tensor


class Graph:
    count: int
    """The graphs made so far under this root."""

    def __init__(self, stored: StoredModel | None = None, parent: Graph | None = None) -> None:
        if stored is None:
            stored = StoredModel(onnx.ModelProto(ir_version=_LOWEST_IR_VERSION))
            stored.model.graph.name = "BuilderGraph" + (f"_{parent.root.count}" if parent else "")
        self.stored, self.model, self.proto = stored, stored.model, stored.model.graph
        self.parent = parent
        self.root: Graph = parent.root if parent else self
        self.count = 1
        self.scopes: list[str] = []
        self.attributes: dict[str, Any] = {}
        """Annotations for the nodes that are added from now on."""
        proto = self.proto
        self._infos = {i.name: i for i in (*proto.value_info, *proto.output, *proto.input)}
        for tensor in proto.initializer:
            self._infos.setdefault(
                tensor.name,
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims),
            )
        self._producers = {name: node for node in proto.node for name in node.output if name}
        self._own = {*self._infos, *self._producers, *initializers(proto)}
        self._below: set[str] = set()
        self._suffixes: dict[str, int] = {}
        self._failures: dict[str, str] = {}
        with translated():
            self.opsets = opsets_of(self.model)
            self._loaded = ordered(proto.node, self._own)
        if parent:
            self.root.count += 1

    def lineage(self) -> Iterator[Graph]:
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def owner(self, name: str) -> Graph:
        for graph in self.lineage():
            if name in graph._own:
                return graph
        known = sorted(name for graph in self.lineage() for name in graph._own)
        listing = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
        hint = f"valid tensors are {listing}" if known else "there are no valid tensors yet"
        raise popart_exception(f"Unknown tensor '{name}' ({hint}).")

    def scoped(self, name: str) -> str:
        return "/".join([*self.scopes, name])

    def fresh(self, name: str) -> str:
        """Claims a name that no enclosing or enclosed graph uses."""
        base = self.scoped(name)
        number = self._suffixes.get(base, 0)
        while True:
            name = f"{base}/{number}" if number else base
            if name not in self._below and all(name not in g._own for g in self.lineage()):
                break
            number += 1
        self._suffixes[base] = number
        self._own.add(name)
        for graph in self.lineage():
            graph._below.add(name)
        return name

    def add_input(self, name: str, element: int = 0, shape: Sequence[int] | None = None) -> None:
        info = self._infos[name] = self.proto.input.add(name=name)
        if element:
            info.type.CopyFrom(helper.make_tensor_type_proto(element, shape))
            self._declare(self._inference, info)

    def add_outer_input(self, name: str) -> None:
        """Makes an enclosing graph's tensor an input, under the same name."""
        self.proto.input.append(self.owner(name).info(name))

    def add_initializer(self, name: str, array: np.ndarray) -> None:
        tensor = initializer_of(name, array)
        self.add_input(name, tensor.data_type, array.shape)
        self.proto.initializer.append(tensor)
        with translated():
            self._inference.constant(name, array)

    def redeclare(self, name: str, shape: Sequence[int], dtype: np.dtype) -> None:
        self._inference.declare(name, shape, dtype)

    def add_output(self, name: str) -> None:
        self.proto.output.append(self.owner(name).info(name))

    def require_opset(self, domain: str, version: int) -> None:
        if self.opsets.setdefault(domain, version) != version:
            raise popart_exception(
                f"Invalid opset {version} used to add an operation. Opset for domain "
                f"{domain or 'ai.onnx'} already defined as {self.opsets[domain]}"
            )
        self._inference.opsets[domain] = self.import_opset(domain, version)

    def import_opset(self, domain: str, version: int) -> int:
        """Only the outermost graph's versions reach the file, and they apply to all."""
        version = self.root.opsets.get(domain, version)
        model = self.root.model
        entry = next((item for item in model.opset_import if domain_of(item) == domain), None)
        if entry is None or entry.version != version:
            (entry or model.opset_import.add(domain=domain)).version = version
            needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
            model.ir_version = max(model.ir_version, needed)
        return version

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: int,
        attributes: Iterable[onnx.AttributeProto] = (),
        name: str = "",
        *,
        domain: str = "",
        version: int,
    ) -> list[str]:
        for tensor in filter(None, inputs):
            self.owner(tensor)
        self.require_opset(domain, version)
        getLogger("builder").trace(f"Adding {domain or 'ai.onnx'}.{op_type}")
        names = [self.fresh(f"{op_type}:{index}") for index in range(outputs)]
        node = self.proto.node.add(op_type=op_type, input=inputs, output=names)
        if domain:
            node.domain = domain
        if name or self.scopes:
            node.name = self.scoped(name or op_type)
        node.attribute.extend(attributes)
        own = {attribute.name for attribute in node.attribute}
        node.attribute.extend(
            helper.make_attribute(key, value)
            for key, value in self.attributes.items()
            if key not in own
        )
        for output in names:
            self._producers[output] = node
            self._infos[output] = self.proto.value_info.add(name=output)
        self._infer(self._inference, node, record=True)
        return names

    def node(self, outputs: Names) -> onnx.NodeProto:
        """The node whose outputs are exactly these."""
        names = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self._producers.get(min(names, default=""))
        if node is None or set(filter(None, node.output)) != names:
            raise popart_exception(
                f"Could not find a node with outputs {' ,'.join(sorted(names))}. Must specify "
                "all outputs of a node"
            )
        return node

    def edited(self, node: onnx.NodeProto) -> None:
        """Infers again the shapes that depend on a node whose attributes changed."""
        changed = set(node.output)
        for later in self.proto.node:
            if changed.intersection((*later.output, *reads(later))):
                self._infer(self._inference, later, record=True)
                changed.update(later.output)

    @functools.cached_property
    def _inference(self) -> Inference:
        """Made on first use, so that loading a model only to save it costs nothing."""
        if self.parent:
            return self.parent._inference.child()
        inference = Inference(self.opsets, building_dialect(), self.model.functions)
        for info in self.proto.input:
            self._declare(inference, info)
        for name, tensor in initializers(self.proto).items():
            try:
                inference.constant(name, tensor)
            except TremulaError as error:
                self._failures[name] = str(error)
        for node in self._loaded:
            self._infer(inference, node, record=False)
        return inference

    def _declare(self, inference: Inference, info: onnx.ValueInfoProto) -> None:
        if (shape := _static_shape(info)) is not None:
            try:
                inference.declare(info.name, shape, info.type.tensor_type.elem_type)
            except TremulaError as error:
                self._failures[info.name] = str(error)

    def _infer(self, inference: Inference, node: onnx.NodeProto, record: bool) -> None:
        """As in the SDK, a faulty node is reported by the session, or when its shape is needed."""
        try:
            values = inference.add(node)
            failures = (
                graph._failures.get(name) for graph in self.lineage() for name in node.input
            )
            failure = next(filter(None, failures), "")
        except (TremulaError, popart_exception) as error:
            values, failure = [None] * len(node.output), str(error)
        for name, value in zip(node.output, values, strict=True):
            self._failures[name] = failure if value is None else ""
            if value is not None and record and name in self._infos:
                kind = helper.make_tensor_type_proto(value.element_type, value.shape)
                self._infos[name].type.CopyFrom(kind)

    def shape(self, name: str) -> Sequence[int] | None:
        """A tensor's shape, if it is known and static."""
        self.owner(name)
        value = self._inference.get(name)
        return None if value is None else value.shape

    def info(self, name: str) -> onnx.ValueInfoProto:
        """What is known of a tensor's type and shape, which may be nothing."""
        info = self._infos.get(name) or onnx.ValueInfoProto(name=name)
        if info.type.tensor_type.HasField("shape"):
            return info
        if (value := self._inference.get(name)) is not None:
            return helper.make_tensor_value_info(name, value.element_type, value.shape)
        return info if self.parent else self._symbolic_infos().get(name, info)

    def _symbolic_infos(self) -> Mapping[str, onnx.ValueInfoProto]:
        """ONNX's own inference, which can follow symbolic sizes. It needs no large weights."""
        proto = self.proto
        small = [tensor for tensor in proto.initializer if np.prod(tensor.dims) <= 64]
        given = dict.fromkeys(item.name for item in (*proto.input, *proto.initializer))
        typed = [info for info in (*proto.value_info, *proto.output) if info.HasField("type")]
        inputs = [self._infos[name] for name in given]
        graph = helper.make_graph(proto.node, proto.name, inputs, [], small, value_info=typed)
        model = helper.make_model(
            graph, opset_imports=self.model.opset_import, functions=self.model.functions
        )
        try:
            inferred = shape_inference.infer_shapes(model, data_prop=True)
        except (shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        return {info.name: info for info in inferred.graph.value_info}

    def described(self, name: str, part: str) -> onnx.TypeProto.Tensor:
        """A tensor's type, of which ``part`` is known; otherwise an error that says why not."""
        graph = self.owner(name)
        kind = graph.info(name).type.tensor_type
        if not (kind.HasField("shape") if part == "shape" else kind.elem_type):
            reason = graph._failures.get(name) or "It depends on an untyped or symbolic input."
            raise popart_exception(f"The {part} of tensor '{name}' is not known. {reason}")
        return kind
