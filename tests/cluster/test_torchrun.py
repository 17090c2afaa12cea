"""Training under torchrun on several hosts."""

import re

import pytest
from cluster.hosts import eventually
from cluster.training import BUILD, assert_same_training, steps_done

# Without this variable, torch 2.13 tells only the nodes of the first round where rank 0 is.
ELASTIC = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "torchrun", "--nnodes=2"]
ELASTIC += ["--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=n2:29400", *BUILD]


@pytest.mark.parametrize("lost_rank", [0, 1])
def test_a_spare_host_replaces_one_that_is_lost(hosts, untrained, undisturbed, lost_rank):
    # Ranks follow the hosts' names, so in both cases another host is rank 0 afterwards.
    lost, survivor, spare = reversed(hosts) if lost_rank else hosts
    lost.limit_rate("20mbit")
    job = survivor.start(*ELASTIC)
    lost.start(*ELASTIC)
    eventually(lambda: steps_done(untrained) >= 25 or job.poll() is not None)
    lost.lose()
    spare.run(*ELASTIC)
    assert job.wait(300) == 0, survivor.log.read_text()
    log = (spare if lost_rank else survivor).log.read_text()
    assert re.search(r"train base: resuming after step [1-5]0\n", log)
    assert_same_training(untrained, undisturbed)
