"""Join this host, whose address is given, to the Ray cluster on the first host.

`ray start --address` does not run while Ray's look-up of a public address is off. This adds a node
as `ray.cluster_utils` does, which needs no look-up.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

head, address = sys.argv[1:]
settings = {"num_cpus": 1, "object_store_memory": 10**8}
node = Node(RayParams(gcs_address=head, node_ip_address=address, **settings), head=False)
print("joined", flush=True)
signal.pause()
