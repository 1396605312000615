"""What was compiled, and where time and memory went: one HTML page, and a trace for Perfetto."""

from tremula.report._recorder import start, start_automatic
from tremula.report._subject import Hint, Subject

__all__ = ["Hint", "Subject", "start", "start_automatic"]
