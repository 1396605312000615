"""The SDK's binary module, which some programs import directly. It has ``popart``'s names."""

from popart import *
