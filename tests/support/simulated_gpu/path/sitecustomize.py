"""Python imports this at start-up. It gives the simulated device to each process of a run that is about to use one."""

import sys


class BeforeTheDeviceIsClaimed:
    """An import hook, so that reward processes and Ray's daemons never import torch."""

    def find_spec(self, name, path, target=None):
        if name == "easyr1.cluster.machine":
            from tests.support.simulated_gpu import install_if_asked

            install_if_asked()


sys.meta_path.insert(0, BeforeTheDeviceIsClaimed())
