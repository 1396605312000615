"""``popart.GraphTransformer``."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from popart._builder.files import PathLike, StoredModel
from popart._builder.graph import Graph
from popart._builder.methods import STRINGS
from popart._errors import popart_exception, translated
from popart._tensor_info import from_onnx_type
from tremula.onnx import all_nodes, from_proto, needed, ordered, reads, to_numpy
from tremula.onnx.internal import domain_of, opsets_of, subgraphs, tensors_of

_TYPE_ATTRIBUTES = ("to", "dtype", "outDataType")
_FLOAT_BY_DEFAULT = ("RandomNormal", "RandomUniform")
# Inputs that ONNX wants in float32 whatever the type of the data.
_SCALES = {"Resize": slice(1, 3), "Upsample": slice(1, 2)}


def _keep(items: Any, kept: Iterable[Any]) -> None:
    """Leaves only ``kept`` in a repeated field."""
    wanted = list(kept)
    identities = {id(item) for item in wanted}
    for index in reversed(range(len(items))):
        if id(items[index]) not in identities:
            del items[index]


def _converted(tensor: TensorProto, new: int, clip: bool) -> TensorProto:
    with translated():
        array = to_numpy(from_proto(tensor))
    dtype = helper.tensor_dtype_to_np_dtype(new)
    if new == TensorProto.INT32:
        limits = np.iinfo(np.int32)
        inside = array.astype(np.int64).clip(limits.min, limits.max)
        if not clip and (inside != array).any():
            raise popart_exception(
                "In convertINT64TensorToINT32, cannot cast int64 to int32: number is too large. "
                f"To clamp the values of tensor '{tensor.name}', set 'clip' to True."
            )
        array = inside
    with np.errstate(over="ignore"):
        array = np.asarray(array).astype(dtype)
    if new == TensorProto.FLOAT16:
        return numpy_helper.from_array(array, tensor.name)
    return helper.make_tensor(tensor.name, new, array.shape, array.ravel())


class GraphTransformer:
    """Edits a whole model, given as bytes or by its path. An edit that fails changes nothing."""

    def __init__(self, modelProtoOrFilename: bytes | PathLike) -> None:
        self._stored = StoredModel.read(modelProtoOrFilename)
        self._model, self._graph = self._stored.model, self._stored.model.graph

    def getModelProto(self) -> bytes:
        return self._stored.serialize()

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        self._stored.externalize(STRINGS.convert(ids), filename)

    def _nodes(self) -> Iterator[onnx.NodeProto]:
        for owner in (self._graph, *self._model.functions):
            yield from all_nodes(owner.node)

    def _convert(self, old: int, new: int, clip: bool = False) -> None:
        nodes = list(self._nodes())
        scales = {name for n in nodes for name in n.input[_SCALES.get(n.op_type, slice(0))]}
        exempt = scales - {""} if old == TensorProto.FLOAT else set()
        spared = [a.t for n in nodes if exempt.intersection(n.output) for a in n.attribute]
        changes = [
            (tensor, _converted(tensor, new, clip))
            for tensor in tensors_of(self._model)
            if tensor.data_type == old and tensor.name not in exempt
            if not any(tensor is other for other in spared)
        ]
        for tensor, replacement in changes:
            self._stored.external.pop(tensor.name, None)
            tensor.CopyFrom(replacement)
        for graph in (self._graph, *(graph for node in nodes for graph in subgraphs(node))):
            for info in (*graph.input, *graph.output, *graph.value_info):
                if info.type.tensor_type.elem_type == old and info.name not in exempt:
                    info.type.tensor_type.elem_type = new
        for node in (node for node in nodes if not exempt.intersection(node.output)):
            given = {attribute.name for attribute in node.attribute}
            for attribute in node.attribute:
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i == old:
                    attribute.i = new
                if attribute.name == "data_type" and attribute.i == from_onnx_type(old):
                    attribute.i = from_onnx_type(new)  # Init holds the SDK's own numbers.
            if old == TensorProto.FLOAT:
                if node.op_type in _FLOAT_BY_DEFAULT and "dtype" not in given:
                    node.attribute.append(helper.make_attribute("dtype", new))
                if node.op_type == "ConstantOfShape" and "value" not in given:
                    zero = helper.make_tensor("value", new, [1], [0])
                    node.attribute.append(helper.make_attribute("value", zero))

    def convertFloatsToHalfs(self) -> None:
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)

    def convertUINT8ToINT32(self) -> None:
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT8ToINT32(self) -> None:
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """A value that does not fit raises an error or, with ``clip``, is clamped."""
        self._convert(TensorProto.INT64, TensorProto.INT32, clip)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Freezes weights: a Constant is never trained."""
        graph, names = self._graph, dict.fromkeys(STRINGS.convert(ids))
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for name in names:
            if name not in tensors:
                raise popart_exception(f"TensorId {name} not in the model initalizers")
        for name in reversed(names):
            node = helper.make_node("Constant", [], [name], name, value=tensors[name])
            graph.node.insert(0, node)
        self._drop_inputs(set(names))

    def convertAllFixedPointInitializersToConstants(self) -> None:
        self.convertInitializersToConstants(
            tensor.name
            for tensor in self._graph.initializer
            if helper.tensor_dtype_to_np_dtype(tensor.data_type).kind in "biu"
        )

    def _drop_inputs(self, names: set[str]) -> None:
        for items in (self._graph.input, self._graph.initializer):
            _keep(items, (item for item in items if item.name not in names))
        for name in names:
            self._stored.external.pop(name, None)

    def removeUnusedInputs(self) -> None:
        graph = self._graph
        used = {name for node in graph.node for name in reads(node)}
        used.update(info.name for info in graph.output)
        self._drop_inputs({item.name for item in (*graph.input, *graph.initializer)} - used)

    def keepOnly(self, outputs: Iterable[str] | None = None) -> None:
        """Removes all that ``outputs``, by default the model's own, do not need. Not in the SDK.

        This takes the loss, the labels and the optimiser's state off a trained model.
        """
        graph = self._graph
        if outputs is not None:
            known = Graph(self._stored)
            infos = [known.owner(name).info(name) for name in STRINGS.convert(outputs)]
            copies = [onnx.ValueInfoProto.FromString(info.SerializeToString()) for info in infos]
            del graph.output[:]
            graph.output.extend(copies)
        if not graph.output:
            raise popart_exception("The model declares no outputs. Name the tensors to keep.")
        given = {item.name for item in (*graph.input, *graph.initializer)}
        with translated():
            order = ordered(list(graph.node), given)
        _keep(graph.node, needed(order, (info.name for info in graph.output)))
        made = {name for node in graph.node for name in node.output}
        _keep(graph.value_info, (info for info in graph.value_info if info.name in made))
        self.removeUnusedInputs()
        domains = {"", *(domain_of(node) for node in self._nodes())}
        imports = self._model.opset_import
        _keep(imports, (entry for entry in imports if domain_of(entry) in domains))

    def prepareNodesForTraining(self) -> None:
        """Makes each BatchNormalization use the batch's statistics, and update its running ones."""
        names = Graph(self._stored)
        modern = opsets_of(self._model).get("", 0) >= 14
        for node in all_nodes(self._graph.node):
            if node.op_type != "BatchNormalization":
                continue
            has_mode = modern and not domain_of(node)
            if has_mode:
                _keep(node.attribute, (a for a in node.attribute if a.name != "training_mode"))
                node.attribute.append(helper.make_attribute("training_mode", 1))
            for index in range(len(node.output), 3 if has_mode else 5):
                node.output.append(names.fresh(f"{node.output[0]}_oi{index}"))
