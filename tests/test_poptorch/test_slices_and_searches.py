"""PopTorch's own operators, against slicing and exhaustive search."""

import collections
import itertools

import pytest
import torch
from torch import nn

import poptorch
from tests.test_poptorch.support import assert_same_weights, twins


@pytest.mark.parametrize("step", [1, 2])
def test_dynamic_slices_train_as_plain_ones(step):
    class Window(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, 8))

        def forward(self, start):
            if poptorch.isRunningOnIpu():
                part = poptorch.dynamic_slice(self.weight, 1, start, 4, step)
                whole = poptorch.dynamic_update(self.weight, part.exp(), -1, start - 1, 4 // step)
            else:
                whole, part = self.weight.clone(), self.weight[:, start : start + 4 : step]
                whole[:, start - 1 : start - 1 + 4 // step] = part.exp()
            return whole, poptorch.identity_loss(whole.square(), "sum")

    model, reference = twins(Window)
    trainer = poptorch.trainingModel(model)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01)
    for start in (1, 4):
        expected = reference(start)
        optimizer.zero_grad()
        expected[1].backward()
        optimizer.step()
        torch.testing.assert_close(trainer(torch.tensor([start])), expected)
    with pytest.raises(poptorch.Error, match="8"):
        trainer(torch.tensor([5 + step]))
    assert_same_weights(model, reference)


def every_labelling(frames, blank):
    """Each labelling's probability, the likeliest first, by trying every path."""
    totals = collections.Counter()
    for path in itertools.product(range(len(frames[0])), repeat=len(frames)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        totals[labels] += frames[range(len(path)), path].sum().exp().item()
    return totals.most_common()


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_finds_the_likeliest_labellings(blank):
    log_probs, lengths = torch.randn(5, 2, 3).log_softmax(2), torch.tensor([5, 3])
    decoder = poptorch.inferenceModel(
        lambda *inputs: poptorch.ctc_beam_search_decoder(*inputs, blank, top_paths=3)
    )
    scores, sizes, labels = decoder(log_probs, lengths)
    for sample, length in enumerate(lengths):
        best = every_labelling(log_probs[:length, sample], blank)[:3]
        for rank, (labelling, probability) in enumerate(best):
            assert tuple(labels[sample, rank, : sizes[sample, rank]].tolist()) == labelling
            assert scores[sample, rank].exp().item() == pytest.approx(probability, rel=1e-4)
    with pytest.raises(poptorch.Error, match="Length 6"):
        decoder(log_probs, torch.tensor([6, 3]))


def test_farthest_and_nearest_points():
    points = torch.tensor([0.0, 1, 10, 4, 20, 21, 29, 22])[:, None]

    def model(points):
        chosen = poptorch.fps(points, [0, 4, 8], 0.5)
        return chosen, poptorch.nearest(points, points[chosen], [0] * 5 + [1] * 3, [0, 0, 1, 1])

    chosen, nearest = poptorch.inferenceModel(model)(points)
    assert chosen.tolist() == [0, 2, 4, 6]
    assert nearest.tolist() == [0, 0, 1, 0, 1, 2, 3, 2]
