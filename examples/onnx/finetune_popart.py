"""Fine-tune an ONNX image classifier with PopART, and score it with ONNX Runtime.

The model takes [batch, 3, height, width] images, normalised as for ImageNet, and gives a score
for each class. The data folder has train/CLASS/* and test/CLASS/*; classes count in sorted order.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from torchvision.datasets import ImageFolder

import popart

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
BATCHES_PER_STEP, WARM_UP_STEPS = 10, 4
Samples = list[tuple[str, int]]


def load(samples: Samples, size: list[int]) -> tuple[np.ndarray, np.ndarray]:
    images = [Image.open(path).convert("RGB").resize(size[::-1]) for path, _ in samples]
    pixels = (np.stack(images).astype(np.float32) / 255 - MEAN) / DEVIATION
    return pixels.transpose(0, 3, 1, 2).copy(), np.int32([label for _, label in samples])


def accuracy(model: Path, samples: Samples, size: list[int]) -> float:
    session, right = onnxruntime.InferenceSession(model), 0
    for start in range(0, len(samples), 100):
        images, labels = load(samples[start : start + 100], size)
        scores = session.run(None, {session.get_inputs()[0].name: images})[0]
        right += (scores.argmax(1) == labels).sum()
    return right / len(samples)


def lamb(rate: float) -> popart.Adam:
    """Its steps are in proportion to each weight, which suits weights with BatchNorm folded in."""
    return popart.Adam({"defaultLearningRate": (rate, False)}, popart.AdamMode.Lamb)


def train(args: argparse.Namespace, images: str, size: list[int], samples: Samples) -> bytes:
    # The file has no loss, so add one, and an input for the labels.
    builder = popart.Builder(args.model)
    labels = builder.addInputTensor("INT32", [args.batch_size], "labels")
    logarithms = builder.aiOnnx.logsoftmax(builder.getOutputTensorIds()[:1], axis=1)
    loss = builder.aiGraphcore.nllloss([logarithms, labels], inputIsLogProbability=True)

    # The file leaves the batch size open, so fix it.
    shapes = popart.InputShapeInfo()
    shapes.add(images, popart.TensorInfo("FLOAT", [args.batch_size, 3, *size]))

    flow, random = popart.DataFlow(BATCHES_PER_STEP, [loss]), np.random.default_rng(0)
    with popart.DeviceManager().acquireAvailableDevice(1) as device:
        session = popart.TrainingSession(
            builder.getModelProto(), flow, loss, lamb(args.rate), device, shapes
        )
        session.prepareDevice()
        session.weightsFromHost()
        session.setRandomSeed(0)
        anchors = session.initAnchorArrays()
        for step in range(args.steps):
            chosen = random.choice(len(samples), BATCHES_PER_STEP * args.batch_size)
            x, y = load([samples[index] for index in chosen], size)
            share = min((step + 1) / WARM_UP_STEPS, 1 - step / args.steps)
            session.updateOptimizerFromHost(lamb(args.rate * share))
            session.run(popart.PyStepIO({images: x, labels: y}, anchors))
            print(f"step {step + 1} of {args.steps}: loss {anchors[loss].mean():.3f}", flush=True)

    # A checkpoint has the loss, the labels and the optimiser's state too. Take them off.
    with tempfile.TemporaryDirectory() as folder:
        session.modelToHost(Path(folder, "checkpoint.onnx"))
        transformer = popart.GraphTransformer(Path(folder, "checkpoint.onnx"))
        transformer.keepOnly()
        return transformer.getModelProto()


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=15, help=f"of {BATCHES_PER_STEP} batches")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rate", type=float, default=0.001)
    parser.add_argument("--test-images", type=int, default=2000, help="a fixed random sample")
    args = parser.parse_args(arguments)
    if min(args.steps, args.batch_size, args.test_images) < 1:
        parser.error("--steps, --batch-size and --test-images must be at least 1")
    for path in (args.model, args.data / "train", args.data / "test", args.output.parent):
        if not path.exists():
            parser.error(f"{path} does not exist")

    model = onnxruntime.InferenceSession(args.model)
    images, size = model.get_inputs()[0].name, model.get_inputs()[0].shape[2:]
    if len(size) != 2 or not all(isinstance(length, int) for length in size):
        parser.error(f"the model's images must have a fixed height and width, not {size}")
    training, test = (ImageFolder(args.data / part) for part in ("train", "test"))
    if training.classes != test.classes:
        parser.error("train and test must have the same classes")
    order = np.random.default_rng(0).permutation(len(test))[: args.test_images]
    held_out = [test.samples[index] for index in order]

    before = accuracy(args.model, held_out, size)
    popart.Builder(train(args, images, size, training.samples)).saveModelProto(args.output)
    after = accuracy(args.output, held_out, size)
    print(f"ONNX Runtime, {len(held_out)} test images: {before:.1%} before, {after:.1%} after")
    return before, after


if __name__ == "__main__":
    main()
