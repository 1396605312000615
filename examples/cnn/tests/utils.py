"""Running the application's scripts and reading their logs, under upstream's names."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

APPLICATION = Path(__file__).resolve().parents[1]


def get_current_interpreter_executable():
    """Quoted, because tests paste it into run_script's parameters."""
    return shlex.quote(sys.executable)


def run_script(script_name, parameters, python=True):
    """Run a script, or with ``python=False`` a command, and return its standard output."""
    if python:
        command = [sys.executable, script_name]
    else:
        folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        command = [shutil.which(script_name, path=folders) or script_name]
    command += shlex.split(parameters)
    result = subprocess.run(command, cwd=APPLICATION, capture_output=True, text=True)
    print(result.stdout, result.stderr, sep="\n")  # pytest shows these when a test fails.
    result.check_returncode()
    return result.stdout


def get_train_accuracy(output):
    return _last(r"\] accuracy: ([\d.]+) %", output)


def get_test_accuracy(output):
    return _last(r"Accuracy on test set: ([\d.]+)%", output)


def get_max_thoughput(output):  # Upstream's tests import this spelling.
    return _last(r"throughput: .* max: ([\d.]+),", output)


def _last(pattern, output):
    found = re.findall(pattern, output)
    assert found, f"No line of the output matches {pattern!r}."
    return float(found[-1])
