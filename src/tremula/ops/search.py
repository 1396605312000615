"""Sequential searches. Their steps depend on the data, so they run as calls to the host."""

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tremula.errors import CaptureError, InputError, user_source
from tremula.graph import Spec
from tremula.ops.host import host_call

_NEVER = -math.inf


def _likely_labellings(
    frames: np.ndarray, blank: int, width: int
) -> list[tuple[tuple[int, ...], float]]:
    """Prefix beam search (Hannun et al., 2014). The most likely labelling comes first."""
    # For each prefix, the log-probabilities of its paths that end in a blank, and in a label.
    beams: dict[tuple[int, ...], list[float]] = {(): [0.0, _NEVER]}
    for frame in frames:
        prefixes, ends = list(beams), np.array(list(beams.values()))
        totals = np.logaddexp(ends[:, 0], ends[:, 1])
        longer = totals[:, None] + frame
        longer[:, blank] = _NEVER
        following: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [_NEVER, _NEVER])
        for row, prefix in enumerate(prefixes):
            following[prefix][0] = totals[row] + frame[blank]
            if prefix:  # A repeated label extends the prefix only after a blank.
                following[prefix][1] = ends[row, 1] + frame[prefix[-1]]
                longer[row, prefix[-1]] = ends[row, 0] + frame[prefix[-1]]
        rows = {prefix: row for row, prefix in enumerate(prefixes)}
        for prefix in prefixes:
            if prefix and (parent := rows.get(prefix[:-1])) is not None:
                merged = np.logaddexp(following[prefix][1], longer[parent, prefix[-1]])
                following[prefix][1], longer[parent, prefix[-1]] = merged, _NEVER
        for cell in np.argsort(-longer, axis=None, kind="stable")[:width].tolist():
            row, label = divmod(cell, len(frame))
            if longer[row, label] > _NEVER:
                following[(*prefixes[row], label)][1] = longer[row, label]
        beams = dict(heapq.nlargest(width, following.items(), lambda beam: _total(beam[1])))
    return [(prefix, _total(ends)) for prefix, ends in beams.items()]


def _total(ends: Sequence[float]) -> float:
    return float(np.logaddexp(ends[0], ends[1]))


def ctc_beam_search(
    log_probs: Tensor, lengths: Tensor, blank: int, beam_width: int, top_paths: int
) -> list[Tensor]:
    """The best labellings of ``[time, batch, classes]``: log-probabilities, lengths, labels."""
    source = user_source()
    if log_probs.dim() != 3 or lengths.shape != log_probs.shape[1:2]:
        raise CaptureError(
            "Incorrect shape for the CTC beam search decoder: it takes [time, batch, classes] "
            f"and [batch], not {list(log_probs.shape)} and {list(lengths.shape)}.",
            source,
        )
    time, batch, classes = log_probs.shape
    if not (0 <= blank < classes and 1 <= top_paths <= beam_width):
        raise CaptureError(
            f"The CTC beam search decoder needs blank ({blank}) to be one of the {classes} "
            f"classes, and top_paths ({top_paths}) to be from 1 to beam_width ({beam_width}).",
            source,
        )
    specs = [
        Spec((batch, top_paths), log_probs.dtype),
        Spec((batch, top_paths), torch.int32),
        Spec((batch, top_paths, time), torch.int32),
    ]

    def decode(log_probs: Tensor, lengths: Tensor) -> list[Tensor]:
        scores, sizes, labels = (spec.empty().zero_() for spec in specs)
        scores.fill_(_NEVER)
        for sample, length in enumerate(lengths.tolist()):
            if not 0 <= length <= time:
                raise InputError(f"Length {length} is not from 0 to the {time} frames.", source)
            frames = log_probs[:length, sample].detach().double().cpu().numpy()
            found = _likely_labellings(frames, blank, beam_width)
            for rank, (path, score) in enumerate(found[:top_paths]):
                scores[sample, rank], sizes[sample, rank] = score, len(path)
                labels[sample, rank, : len(path)] = torch.tensor(path)
        return [scores, sizes, labels]

    return host_call(decode, [log_probs, lengths], specs)


def farthest_points(
    points: Tensor, bounds: Sequence[int], ratio: float, random_start: bool
) -> Tensor:
    """From each range of rows, a share of them, each the farthest from those chosen before."""
    ranges = list(itertools.pairwise(bounds))
    if bounds[0] < 0 or bounds[-1] > len(points) or any(a > b for a, b in ranges):
        raise CaptureError(
            f"The ranges {list(bounds)} must ascend, from 0 to the {len(points)} points.",
            user_source(),
        )
    if not 0 < ratio <= 1:
        raise CaptureError(f"The ratio must be above 0 and at most 1, not {ratio}.", user_source())
    counts = [math.ceil(np.float32(end - begin) * np.float32(ratio)) for begin, end in ranges]

    def sample(points: Tensor, starts: Tensor) -> list[Tensor]:
        chosen = []
        for (begin, end), count, start in zip(ranges, counts, starts.tolist(), strict=True):
            cloud = points.reshape(len(points), -1)[begin:end].float()
            distances, point = cloud.new_full([len(cloud)], math.inf), int(start * len(cloud))
            for _ in range(count):
                chosen.append(begin + point)
                distances = distances.minimum((cloud - cloud[point]).square().sum(1))
                distances[point] = -1
                point = int(distances.argmax())
        return [torch.tensor(chosen, dtype=torch.int64)]

    starts = (torch.rand if random_start else torch.zeros)(len(ranges))
    return host_call(sample, [points, starts], [Spec((sum(counts),), torch.int64)])[0]


def suppress_boxes(
    scores: Tensor, boxes: Tensor, count: int, overlap: float, floor: float, sigma: float = 0.0
) -> list[Tensor]:
    """Non-maximum suppression within each class, of ``[batch, boxes, classes]`` scores.

    Returns the best ``count`` boxes that score above ``floor``: their indices (padded with -1),
    scores, corners and classes, and how many each sample has. A ``sigma`` makes it soft
    (Bodla et al., 2017).
    """
    if scores.dim() != 3 or boxes.shape != (*scores.shape[:2], 4):
        raise CaptureError(
            "Non-maximum suppression takes [batch, boxes, classes] and [batch, boxes, 4], not "
            f"{list(scores.shape)} and {list(boxes.shape)}.",
            user_source(),
        )
    shape = (len(scores), count)
    specs = [
        Spec(shape, torch.int32),
        Spec(shape, scores.dtype),
        Spec((*shape, 4), boxes.dtype),
        Spec(shape, torch.int32),
        Spec(shape[:1], torch.int32),
    ]
    run = functools.partial(_suppress, specs=specs, overlap=overlap, floor=floor, sigma=sigma)
    return host_call(run, [scores, boxes], specs)


def _suppress(
    scores: Tensor, boxes: Tensor, specs: Sequence[Spec], overlap: float, floor: float, sigma: float
) -> list[Tensor]:
    indices, best, corners, classes, found = (spec.empty().zero_() for spec in specs)
    indices.fill_(-1)
    classes.fill_(torch.iinfo(torch.int32).max)
    for sample, (left, box) in enumerate(zip(scores.float().clone(), boxes.float(), strict=True)):
        areas = (box[:, 2:] - box[:, :2]).prod(1)
        for rank in range(indices.shape[1]):
            index, kind = divmod(int(left.argmax()), left.shape[1])
            if not left[index, kind] > floor:
                break
            indices[sample, rank], classes[sample, rank], found[sample] = index, kind, rank + 1
            best[sample, rank], corners[sample, rank] = left[index, kind], box[index]
            sides = box[:, 2:].minimum(box[index, 2:]) - box[:, :2].maximum(box[index, :2])
            common = sides.clamp(min=0).prod(1)
            shares = (common / (areas + areas[index] - common)).nan_to_num()
            if sigma:
                left[:, kind] *= (-shares.square() / sigma).exp()
            else:
                left[shares > overlap, kind] = _NEVER
            left[index, kind] = _NEVER
    return [indices, best, corners, classes, found]
