"""A wide layer, split among the instances. Start it with poprun."""

import torch
from torch import Tensor, nn

import popdist
import popdist.poptorch
import poptorch
import tremula.collectives

PARTS = popdist.getNumTotalReplicas()


class Wide(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(PARTS, 32, 512 // PARTS) / 8)
        self.down = nn.Parameter(torch.randn(PARTS, 512 // PARTS, 10) / 8)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        scores = tremula.collectives.all_reduce((x @ self.up).tanh() @ self.down)
        return nn.functional.cross_entropy(scores, labels)


torch.manual_seed(0)  # Every instance has the same weights, and the same batch.
model, x, labels = Wide(), torch.randn(8, 32), torch.randint(10, [8])
up = model.up.detach().clone().requires_grad_()
nn.functional.cross_entropy(((x @ up).tanh() @ model.down.detach()).sum(0), labels).backward()

optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
trainer = poptorch.trainingModel(model, popdist.poptorch.Options(), optimizer)
own = poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup
trainer.up.replicaGrouping(*own)
trainer.down.replicaGrouping(*own)
trainer(x, labels)

torch.testing.assert_close(model.up.data, up.data - 0.1 * up.grad)
print(f"This instance holds {trainer.summary().weights['up'].nbytes:,} of {up.nbytes:,} bytes.")
