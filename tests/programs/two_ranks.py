"""Two ranks share one problem and have one each, and rank 0 tunes for longer than their collectives may wait."""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

from support.user_kernels import autotuned, blocks, launch

TIMEOUT_S = 2
os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Or it would wait for a name server that isn't there.
rank, waits = int(os.fork() == 0), [TIMEOUT_S + 0.5]


def dawdle(arguments):
    if arguments["n"] == 1000 and waits:
        time.sleep(waits.pop())


kernel = autotuned(blocks(32, 64, 128, pre_hook=dawdle))
timeout, store = datetime.timedelta(seconds=TIMEOUT_S), dist.FileStore(sys.argv[1], 2)
store.set_timeout(timeout)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
_set_pg_timeout(timeout)
group, day = dist.group.WORLD, datetime.timedelta(days=1)
assert (store.timeout, group._get_backend(torch.device("cpu")).options._timeout) == (day, day)
block = torch.tensor([launch(kernel, 100)])
launch(kernel, 10 if rank else 1000)
dist.all_gather(both := [block.clone(), block.clone()], block)
assert both[0] == both[1]
dist.destroy_process_group()
if rank == 0:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
