"""Python imports this as it starts, when ``tremula.compat`` has put this folder on its path."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    # A program may start other Pythons, which inherit the path and may lack Tremula.
    if importlib.util.find_spec("tremula") is not None:
        from tremula import compat

        compat.install()

    here = os.path.dirname(os.path.abspath(__file__))
    later = sys.path[[os.path.abspath(path) for path in sys.path].index(here) + 1 :]
    hidden = importlib.machinery.PathFinder.find_spec(__name__, later)
    if hidden is not None and hidden.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


_start()
