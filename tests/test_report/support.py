"""A pipelined model, and the report's page as data."""

import json
from xml.etree import ElementTree

import torch
from torch import nn

import poptorch

ITERATIONS, ACCUMULATION, MICRO_BATCH = 2, 4, 3


class Pipeline(nn.Module):
    def __init__(self, name="first"):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleDict({name: nn.Linear(6, 16), "norm": nn.BatchNorm1d(16)})
        self.head = poptorch.BeginBlock(nn.Linear(16, 4), ipu_id=1)

    def forward(self, x, labels):
        for layer in self.layers.values():
            x = poptorch.set_available_memory(layer(x), 0.25)
        return nn.functional.cross_entropy(self.head(nn.functional.dropout(x.tanh())), labels)


def pipeline_options():
    options = poptorch.Options().deviceIterations(ITERATIONS).randomSeed(1)
    options.Training.gradientAccumulation(ACCUMULATION)
    options.Tremula.mergeStages(False)
    return options


def batch():
    rows, generator = ITERATIONS * ACCUMULATION * MICRO_BATCH, torch.Generator().manual_seed(0)
    return torch.randn(rows, 6, generator=generator), torch.arange(rows) % 4


def trainer_of(model, options):
    return poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters()))


class Page:
    def __init__(self, path):
        self.text = path.read_text()
        self._body = ElementTree.fromstring(self.text[self.text.index("<body>") : -len("</html>")])
        self.trace = json.loads(path.with_name("trace.json").read_text())

    def rows(self, section):
        """The rows of a section's first table."""
        table = self._body.find(f".//section[@id='{section}']//tbody")
        rows = [] if table is None else table
        return [["".join(cell.itertext()) for cell in row] for row in rows]

    def column(self, section, number):
        return {row[0]: row[number] for row in self.rows(section)}

    @property
    def facts(self):
        return {pair[0].text: pair[1].text for pair in self._body.findall(".//dl/div")}

    def slices(self, track):
        events = self.trace["traceEvents"]
        names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        return [e for e in events if e["ph"] == "X" and names[e["tid"]] == track]
