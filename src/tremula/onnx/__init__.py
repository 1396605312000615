"""ONNX files: ``load`` and ``save`` them as modules, or serve them with ``backend``."""

from tremula.onnx import _operators as _operators  # Fills the standard table.
from tremula.onnx._checks import check_model
from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import ModelError, NotStaticError, UnknownOperatorError
from tremula.onnx._importer import Graph, Imported, import_model, lower
from tremula.onnx._inference import Inference
from tremula.onnx._loading import load_model
from tremula.onnx._lowering import Lowering
from tremula.onnx._module import Module, load, save
from tremula.onnx._node import Node, Value
from tremula.onnx._structure import all_nodes, describe, initializers, needed, ordered, reads
from tremula.onnx._table import STANDARD, Operators
from tremula.onnx._types import element_type, from_numpy, from_proto, to_numpy, torch_dtype

__all__ = [
    "STANDARD",
    "Dialect",
    "Graph",
    "Imported",
    "Inference",
    "Lowering",
    "ModelError",
    "Module",
    "Node",
    "NotStaticError",
    "Operators",
    "UnknownOperatorError",
    "Value",
    "all_nodes",
    "check_model",
    "describe",
    "element_type",
    "from_numpy",
    "from_proto",
    "import_model",
    "initializers",
    "load",
    "load_model",
    "lower",
    "needed",
    "ordered",
    "reads",
    "save",
    "to_numpy",
    "torch_dtype",
]
