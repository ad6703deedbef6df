"""`make cluster-up` and `make cluster-down`, and fetching beforehand what a cluster needs."""

import argparse
import os
import sys

from testbed import dockerfile, image, tools
from testbed.deployment import Deployment
from testbed.host import ClusterError


def up(deployment: Deployment) -> None:
    cluster = deployment.cluster
    if reason := tools.missing():
        raise ClusterError(reason)
    if cluster.daemon("kube-apiserver").pid() is None:
        cluster.down()
        deployment.up()
    else:
        deployment.ensure_running()
    print(f"""\
The cluster is up: two nodes with simulated cards, in a network namespace of their own.

  alias kubectl={cluster.kubectl_script}
  kubectl apply -f examples/pods.yaml
  kubectl get pods -o wide
  kubectl logs train

Its logs are in {os.path.relpath(cluster.folder)}. `make cluster-down` removes it.""")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["up", "down", "prepare", "dockerfile"])
    try:
        action = parser.parse_args().action
        if action == "up":
            up(Deployment("dev"))
        elif action == "down":
            Deployment("dev").cluster.down()
        elif action == "dockerfile":
            if reason := tools.missing():
                sys.exit(reason)
            dockerfile.build()
        elif not tools.missing():  # the tests say what is
            tools.install()
            image.archive()
    except ClusterError as error:
        sys.exit(f"{error}\n`make cluster-down` removes whatever was started.")
