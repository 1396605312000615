import subprocess
import sys
import textwrap

TREMULA = (sys.executable, "-m", "tremula.cli")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
