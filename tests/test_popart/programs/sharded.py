"""Trains the tests' network under poprun, with the optimiser's state in shards."""

import json
import sys
from pathlib import Path

import popart
import popdist
import popdist.popart

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.test_popart import support

popdist.init()
instance, options = popdist.getInstanceIndex(), popart.SessionOptions()
popdist.popart.configureSessionOptions(options)
options.optimizerStateTensorLocationSettings = popart.TensorLocationSettings(
    popart.TensorLocation(popart.TensorStorage.OffChip, popart.ReplicatedTensorSharding.On), 0, 2
)
optimizer = popart.SGD({"defaultMomentum": (0.0, False)})
net = support.network(seed=instance)
session = support.training(net, optimizer, options, batches=2, on=popdist.popart.getDevice())
session.broadcastWeights(0)
session.weightsFromHost()
support.step(session, support.data(2, 4)[:, 2 * instance : 2 * instance + 2].copy())
state = session.summary().optimizer_state.values()
found = {
    "shard_bytes": [place.nbytes for place in state if place.sharded and place.off_chip],
    "weights": {name: x.tolist() for name, x in support.read(session).items()},
}
Path(sys.argv[1], f"{instance}.json").write_text(json.dumps(found))
