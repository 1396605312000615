"""What Tremula's own front ends use beyond ``tremula.onnx``. It is not public, and may change."""

from tremula.onnx._errors import ExternalDataError
from tremula.onnx._limits import check_size
from tremula.onnx._loading import Place, load_with_places
from tremula.onnx._operators.common import (
    along,
    as_type,
    axes_of,
    axis_of,
    from_orderable,
    listed,
    orderable,
    restored,
    signed,
    widened,
)
from tremula.onnx._operators.control import unroll_scan
from tremula.onnx._operators.convolution import convolution
from tremula.onnx._operators.indexing import gather
from tremula.onnx._operators.recurrent import lstm
from tremula.onnx._operators.shapes import pad_constant
from tremula.onnx._saving import save_model, serialize, write_tensors
from tremula.onnx._schemas import domain_of, find_schema, has_body, opsets_of
from tremula.onnx._step import Step
from tremula.onnx._structure import subgraphs, tensors_of
from tremula.onnx._table import Row
from tremula.onnx._types import type_name

__all__ = [
    "ExternalDataError",
    "Place",
    "Row",
    "Step",
    "along",
    "as_type",
    "axes_of",
    "axis_of",
    "check_size",
    "convolution",
    "domain_of",
    "find_schema",
    "from_orderable",
    "gather",
    "has_body",
    "listed",
    "load_with_places",
    "lstm",
    "opsets_of",
    "orderable",
    "pad_constant",
    "restored",
    "save_model",
    "serialize",
    "signed",
    "subgraphs",
    "tensors_of",
    "type_name",
    "unroll_scan",
    "widened",
    "write_tensors",
]
