"""Image files to batches, against Pillow and NumPy."""

import io
import os
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor

import import_helper  # noqa: F401
import numpy as np
import pytest
import torch
from classifier import arguments
from classifier.data import augment, cache
from classifier.data.batches import PADDING, TrainingBatches, ValidationBatches
from classifier.data.folders import FolderImages
from classifier.data.sources import open_images
from classifier.errors import UsageError
from PIL import Image

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), dtype=np.uint8)


def settings(folder, *flags):
    flags = ["--data-dir", str(folder), "--data-cache-dir", str(folder / "cache"), *flags]
    return arguments.for_training([*flags, "--seed", "1", "--eight-bit-io"])[0]


def opened(folder, train=True, **kwargs):
    return open_images(settings(folder), 32, train=train, generated=0, **kwargs)


def everything(images):
    return images.read(np.arange(len(images)))


def put(path, image, **kwargs):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **kwargs)


@pytest.fixture
def folder(tmp_path):
    for index, image in enumerate(PIXELS):
        put(tmp_path / "cifar10/train" / "ab"[index // 12] / f"{index:02}.png", image)
    return tmp_path


def test_untidy_folders_just_work(tmp_path):
    put(tmp_path / "a/1 grey.PNG", Image.new("L", (50, 20), 90))
    put(tmp_path / "a/2.png", Image.new("RGBA", (8, 8), (10, 20, 30, 255)))
    put(tmp_path / "a/3 clear.png", Image.new("RGBA", (8, 8), (10, 20, 30, 0)))
    put(tmp_path / "a/4 deep.png", np.full((8, 8), 0x4000, np.uint16))
    put(tmp_path / "é/nested/5.JPEG", Image.new("CMYK", (99, 99), (255, 255, 255, 0)))
    for stray in ("README", "a/Thumbs.db", "a/._2.png", ".git/x.png", "__MACOSX/x.png", "empty/x"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not an image")
    source = FolderImages(tmp_path, 16)
    images, labels = everything(source)
    assert (source.classes, labels.tolist()) == (["a", "é"], [0, 0, 0, 0, 1])
    colours = np.array([[90] * 3, [10, 20, 30], [255] * 3, [64] * 3, [0] * 3])
    np.testing.assert_allclose(
        images, np.broadcast_to(colours[:, None, None], images.shape), atol=1
    )


def test_validation_labels_follow_the_training_classes(folder):
    put(folder / "cifar10/test/b/0.png", PIXELS[0])
    assert everything(opened(folder, train=False, classes=["a", "b"]))[1].tolist() == [1]
    with pytest.raises(UsageError, match="class 'b'"):
        opened(folder, train=False, classes=["a"])


def test_missing_data_and_damaged_images_are_named(folder):
    with pytest.raises(UsageError, match=r"no cifar10 validation data in .*TREMULA_DATA"):
        opened(folder, train=False)
    (folder / "cifar10/train/a/03.png").write_text("damaged")
    with pytest.raises(UsageError, match=r"03\.png"):
        opened(folder)
    assert [file.suffix for file in (folder / "cache").iterdir()] in ([], [".lock"])


def test_images_are_decoded_once_even_by_two_at_a_time(folder, monkeypatch):
    decoded, decode = [], FolderImages._decode
    monkeypatch.setattr(
        FolderImages, "_decode", lambda self, file: decoded.append(file) or decode(self, file)
    )
    before = sorted((folder / "cifar10").rglob("*"))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(opened, [folder] * 3))
    assert len(decoded) == len(PIXELS)
    for result in results:
        np.testing.assert_array_equal(everything(pickle.loads(pickle.dumps(result)))[0], PIXELS)
    assert sorted((folder / "cifar10").rglob("*")) == before
    assert results[0].path.stat().st_mode & 0o077 == 0


def test_the_cache_follows_the_folder_and_mends_itself(folder):
    opened(folder)
    put(folder / "cifar10/train/a/00.png", PIXELS[5])
    (folder / "cifar10/train/b/23.png").unlink()
    expected = PIXELS[[5, *range(1, 23)]]
    np.testing.assert_array_equal(everything(opened(folder))[0], expected)
    (entry,) = (folder / "cache").glob("*.npy")
    for size in (5000, 20, 0):
        os.truncate(entry, size)
        np.testing.assert_array_equal(everything(opened(folder))[0], expected)


def test_an_unusable_cache_folder_only_costs_time(folder):
    (folder / "cache").write_text("a file in the way")
    images = opened(folder)
    assert not isinstance(images, cache.Cached)
    np.testing.assert_array_equal(everything(images)[0], PIXELS)


def write_archive(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


@pytest.mark.parametrize("unpacked", [False, True])
@pytest.mark.parametrize("kind", ["python", "binary"])
def test_the_official_archives(tmp_path, kind, unpacked):
    planes, labels = PIXELS.transpose(0, 3, 1, 2).reshape(24, -1), np.arange(24) % 10
    members = {}
    for index, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        part = slice(4 * index, 4 * index + 4)
        if kind == "python":
            batch = {"data": planes[part], "labels": labels[part].tolist()}
            members[f"cifar-10-batches-py/{name}"] = pickle.dumps(batch, protocol=4)
        else:
            rows = np.column_stack([labels[part], planes[part]]).astype(np.uint8)
            members[f"cifar-10-batches-bin/{name}.bin"] = rows.tobytes()
    if unpacked:
        for name, content in members.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
    else:
        write_archive(tmp_path / f"cifar10/cifar-10-{kind}.tar.gz", members)
    for train, part in [(True, slice(20)), (False, slice(20, 24))]:
        np.testing.assert_equal(everything(opened(tmp_path, train)), (PIXELS[part], labels[part]))


def test_an_archive_may_hold_only_arrays(tmp_path):
    members = {"test_batch": pickle.dumps({"data": range(3)})}
    write_archive(tmp_path / "cifar10/cifar-10-python.tar.gz", members)
    with pytest.raises(UsageError, match=r"builtins\.range"):
        opened(tmp_path, train=False)


def test_shifting_and_flipping():
    draws = np.random.default_rng(1).random((24, augment.DRAWS))
    results = augment.shift_and_flip(PIXELS, draws, 32)
    for image, draw, result in zip(PIXELS, draws, results, strict=True):
        top, left = int(draw[0] * 9), int(draw[1] * 9)
        padded = np.pad(image, [(4, 4), (4, 4), (0, 0)], mode="reflect")
        expected = padded[top : top + 32, left : left + 32]
        np.testing.assert_array_equal(
            result.permute(1, 2, 0), expected[:, ::-1] if draw[2] < 0.5 else expected
        )


def test_cropping_and_flipping():
    quarter = (0.25 - 0.08) / 0.92
    draws = np.array([[quarter, 0.5, 0.9, 1.0, 0.0], [quarter, 0.5, 0.1, 0.0, 1.0]])
    result = augment.crop_and_flip(PIXELS[:2], draws, 16).permute(0, 2, 3, 1)
    np.testing.assert_allclose(result, [PIXELS[0, :16, 16:], PIXELS[1, 16:, 15::-1]], atol=0.01)


def test_replicas_get_the_same_images_in_any_number_of_instances(folder):
    args, images = settings(folder), opened(folder)
    whole = TrainingBatches(args, images, 32, (3, 1, 4), 0)
    halves = [TrainingBatches(args, images, 32, (3, 2, 2), instance) for instance in range(2)]
    for step in (3, 0, 1):
        joined = torch.stack([half[step][0].view(3, 2, -1) for half in halves], dim=1)
        assert torch.equal(joined.flatten(), whole[step][0].flatten())
    epochs = [torch.cat([whole[2 * epoch + step][1] for step in range(2)]) for epoch in range(2)]
    assert [labels.bincount().tolist() for labels in epochs] == [[12, 12]] * 2
    assert not torch.equal(*epochs)


@pytest.mark.parametrize("batch_size", [1, 7, 24, 64])
def test_validation_has_each_image_once(folder, batch_size):
    batches = ValidationBatches(settings(folder), opened(folder), 32, batch_size)
    images, labels = map(torch.cat, zip(*(batches[i] for i in range(len(batches))), strict=True))
    assert len(labels) == len(batches) * batch_size
    np.testing.assert_array_equal(images[labels != PADDING].permute(0, 2, 3, 1), PIXELS)
