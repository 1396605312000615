"""Images in one folder for each class."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from classifier.errors import UsageError

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


class FolderImages:
    """Decodes on demand: the largest central square of each file, scaled to ``side``.

    ``classes`` numbers the labels. Without it they follow the folders' sorted names.
    """

    def __init__(self, root: Path, side: int, classes: list[str] | None = None) -> None:
        found = {
            folder.name: files
            for folder in sorted(root.iterdir())
            if folder.is_dir() and _visible(folder.name) and (files := _image_files(folder))
        }
        if not found:
            raise UsageError(f"{root} holds no images. Put them in one folder for each class.")
        self.classes = list(found) if classes is None else classes
        numbers = {name: number for number, name in enumerate(self.classes)}
        if unknown := [name for name in found if name not in numbers]:
            raise UsageError(
                f"{root} has the class {unknown[0]!r}, which the training data lacks. "
                "Give the class folders the same names in both."
            )
        self.files = [file for files in found.values() for file in files]
        self._labels = np.array([numbers[name] for name, files in found.items() for _ in files])
        self._side = side

    def __len__(self) -> int:
        return len(self.files)

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        files = [self.files[index] for index in indices]
        # Pillow decodes outside the GIL, but tiny images spend their time in Python.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            each = pool.map if self._side > 64 else map
            return np.stack(list(each(self._decode, files))), self._labels[indices]

    def _decode(self, file: str) -> np.ndarray:
        shape = (self._side, self._side)
        try:
            with Image.open(file) as opened:
                opened.draft("RGB", shape)  # A large JPEG decodes straight to a smaller scale.
                image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("RGB")
            if image.size != shape:
                image = ImageOps.fit(image, shape, Image.Resampling.BILINEAR)
            return np.asarray(image)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(f"Cannot decode {file} ({error}). Replace or remove it.") from None


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _image_files(folder: Path) -> list[str]:
    files = []
    for parent, children, names in os.walk(folder):
        children[:] = filter(_visible, children)
        images = (name for name in names if _visible(name) and name.lower().endswith(_EXTENSIONS))
        files += [os.path.join(parent, name) for name in images]
    if broken := [file for file in files if not os.path.exists(file)]:
        raise UsageError(f"{broken[0]} links to a missing file. Repair or remove it.")
    return sorted(files)
