"""Log lines on standard output, progress on standard error, and figures in CSV files."""

import csv
import logging
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from classifier import distributed
from classifier.errors import UsageError

logger = logging.getLogger("classifier")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stdout)
        sys.stdout.flush()


class Log:
    """Sets logging up. Only the first instance speaks or writes."""

    def __init__(self, folder: str | None) -> None:
        self._folder = Path(folder) if folder and distributed.is_primary() else None
        logger.propagate = False
        logger.setLevel(logging.INFO if distributed.is_primary() else logging.ERROR)
        console = _AboveBars()
        console.setFormatter(logging.Formatter("[%(levelname)s] %(message)s"))
        logger.handlers = [console]
        if self._folder:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                file = logging.FileHandler(self._folder / "log.txt", encoding="utf-8")
            except OSError as error:
                raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from None
            file.setFormatter(logging.Formatter("%(asctime)s [%(levelname)s] %(message)s"))
            logger.addHandler(file)

    def record(self, table: str, row: Mapping[str, Any]) -> None:
        if self._folder:
            with (self._folder / f"{table}.csv").open("a", newline="") as stream:
                writer = csv.DictWriter(stream, list(row))
                if stream.tell() == 0:
                    writer.writeheader()
                writer.writerow(row)


class Progress:
    """A bar on a terminal. In a pipe or a file, a plain line now and then."""

    SECONDS_BETWEEN_LINES = 15

    def __init__(self, total: int, label: str, *, unit: str = "step", always: bool = False) -> None:
        self._shown = always or distributed.is_primary()
        self._total, self._label, self._unit, self._done = total, label, unit, 0
        self._started = self._printed = time.monotonic()
        self._bar = None
        if self._shown and sys.stderr.isatty():
            self._bar = tqdm(total=total, desc=label, unit=unit, leave=False)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, note: str = "", amount: int = 1) -> None:
        self._done += amount
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(amount)
        elif self._shown and now - self._printed > self.SECONDS_BETWEEN_LINES:
            self._printed = now
            line = tqdm.format_meter(
                self._done,
                self._total,
                now - self._started,
                prefix=self._label,
                ascii=True,
                unit=self._unit,
                postfix=note,
            )
            print(line, file=sys.stderr, flush=True)
