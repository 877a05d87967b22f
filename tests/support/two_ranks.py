"""Run by torchrun: trains each pickled case as a worker would, for the price of one start-up."""

import pickle
import sys
from pathlib import Path

import torch

from driftline.store.artifacts import Draft
from driftline.training import loading
from driftline.training.ranks import Ranks

if __name__ == "__main__":
    ranks = Ranks.join()
    Draft.clear_scratch = lambda draft: None  # the checkpoints stay, to be resumed from
    if ranks.is_first:
        for workspace, settings in pickle.loads(Path(sys.argv[1]).read_bytes()):
            workspace.run("train", settings)
    else:
        load_weights = loading.load_weights

        def unless_sharded(policy, spec):
            assert spec.launch.strategy != "fsdp", "only the first rank may load weights"
            return load_weights(policy, spec)

        loading.load_weights = unless_sharded
        from_file = torch.UntypedStorage.from_file

        def mapping(name, *arguments, **options):
            print(f"mapping {Path(name).name}", file=sys.stderr)
            return from_file(name, *arguments, **options)

        torch.UntypedStorage.from_file = staticmethod(mapping)
        ranks.follow()
    ranks.leave()
