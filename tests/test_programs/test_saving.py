"""Programs save checkpoints from one instance, although every instance holds a shard."""

import sys

from tests.test_programs.support import run, write

PROGRAM = """
import copy, popdist, popdist.poptorch, poptorch, torch

class Model(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).square(), "mean")

popdist.init()
torch.manual_seed(0)
model, options, x = Model(128, 128), popdist.poptorch.Options(), torch.randn(2, 128)
reference = copy.deepcopy(model)
reference(x).backward()
location = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
options.TensorLocations.setOptimizerLocation(location)
optimizer = poptorch.optim.SGD(model.parameters(), 0.0, momentum=0.5, use_combined_accum=False)
trainer = poptorch.trainingModel(model, options, optimizer)
for savers, factor in (({0}, 1), ({1}, 1.5), ({0, 1}, 1.75)):
    trainer(x[popdist.getInstanceIndex(), None])
    if state := popdist.execute_on_instances(savers, optimizer.state_dict):
        velocity = state["ipu_state"]["Accl1___weight"]
        torch.testing.assert_close(velocity, factor * reference.weight.grad)
        print(any(each.sharded for each in trainer.summary().optimizer_state.values()))
"""


def test_some_instances_read_sharded_state_while_the_others_wait(tmp_path):
    write(tmp_path / "save.py", PROGRAM)
    poprun = (sys.executable, "-m", "tremula.poprun", "--num-instances=2", "--tag-output=no")
    done = run(*poprun, sys.executable, "save.py")
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 4), done.stderr
