"""PopART: build, run and train ONNX models."""

from popart._enums import *
from popart._errors import *
from popart._tensor_info import *
from popart._variables import *
