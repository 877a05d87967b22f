"""A Ray head and a second node on loopback, each with one CPU.

It prints its address. A line on standard input kills the second node, and the end of that input
stops the cluster.
"""

import secrets
import sys
from unittest import mock

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}
"""For the cluster's process, and for those that use it."""
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 6,
}

if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(enable_token_auth=True)
    # That server asks cloud metadata addresses where it runs, even with usage reports off.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster.add_node(**node, include_dashboard=False, _system_config=_QUICK_TO_NOTICE)
        second = cluster.add_node(**node)
    print("address", cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
    cluster.shutdown()
