"""ONNX Runtime's own operators, which its optimiser and quantiser leave in a file.

They mean what they do on its CPU provider. ``docs/ContribOperators.md`` there describes them.
"""

from tremula.onnx._operators.microsoft import attention, layers, quantized  # noqa: F401
