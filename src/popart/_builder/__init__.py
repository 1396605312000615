"""Building, editing and storing ONNX models."""

from popart._builder.builder import Builder
from popart._builder.definitions import OpDefinition, getSupportedOperationsDefinition
from popart._builder.graph import DEFAULT_OPSET
from popart._builder.input_settings import InputSettings
from popart._builder.supported import (
    OperatorIdentifier,
    getSupportedOperations,
    getUnsupportedOperations,
)
from popart._builder.transformer import GraphTransformer

__all__ = [
    "Builder",
    "GraphTransformer",
    "InputSettings",
    "OpDefinition",
    "OperatorIdentifier",
    "defaultAiGraphcoreOpset",
    "defaultAiOnnxMlOpset",
    "defaultAiOnnxOpset",
    "getSupportedOperations",
    "getSupportedOperationsDefinition",
    "getUnsupportedOperations",
]

defaultAiOnnxOpset = DEFAULT_OPSET
defaultAiOnnxMlOpset = 1
defaultAiGraphcoreOpset = 1
