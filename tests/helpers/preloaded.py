"""What the fork server imports, once, for all the processes that the tests start from it."""

import gc
from importlib import import_module

gc.disable()
for name in (
    *("pytest", "networkx", "sklearn.metrics", "torch.distributed.run"),
    *("dfl_dist.cli.train", "dfl_dist.cli.sweep", "dfl_dist.cluster.rank", "dfl_dist.training.run"),
):
    import_module(name)
gc.freeze()  # otherwise a child's first collection would copy every page
gc.enable()
