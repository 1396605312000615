"""Extract a fixed part of an archive of CIFAR-10 class folders, for quick tests on real images.

Each class gives its first images in order of name. Afterwards set TREMULA_DATA=DEST.
"""

import argparse
import shutil
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path, PurePosixPath


def choose(archive, limits):
    """{(split, class): [(file name, bytes)]}, for the members named .../SPLIT/CLASS/FILE."""
    found = defaultdict(list)
    with tarfile.open(archive, "r|*") as stream:
        for member in stream:
            parts = PurePosixPath(member.name).parts[-3:]
            hidden = any(part.startswith(".") for part in parts)
            if member.isfile() and len(parts) == 3 and parts[0] in limits and not hidden:
                found[parts[:2]].append((parts[2], stream.extractfile(member).read()))
    return {folder: sorted(files)[: limits[folder[0]]] for folder, files in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("dest", type=Path)
    parser.add_argument("--train", type=int, default=300, help="images per class (%(default)s)")
    parser.add_argument("--test", type=int, default=100, help="images per class (%(default)s)")
    args = parser.parse_args()
    if min(args.train, args.test) < 1:
        parser.error("--train and --test must be at least 1")
    target = args.dest / "cifar10"
    if target.exists():
        sys.exit(f"error: {target} exists. Remove it, or choose another DEST.")
    try:
        chosen = choose(args.archive, {"train": args.train, "test": args.test})
    except (OSError, EOFError, tarfile.TarError) as error:
        sys.exit(f"error: cannot read {args.archive}: {error}")
    if {split for split, _ in chosen} != {"train", "test"}:
        sys.exit(f"error: {args.archive} does not hold train/CLASS/ and test/CLASS/ folders.")

    args.dest.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.dest) as scratch:
        for (split, label), files in chosen.items():
            folder = Path(scratch, "cifar10", split, label)
            folder.mkdir(parents=True)
            for name, content in files:
                (folder / name).write_bytes(content)
        shutil.move(Path(scratch, "cifar10"), target)
    print(f"Wrote {sum(map(len, chosen.values()))} images to {target}")


if __name__ == "__main__":
    main()
