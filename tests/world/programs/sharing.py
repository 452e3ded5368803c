"""What programs do with a folder that all ranks share."""

from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, errors, make_model, make_optimizer

if RANK == 0:
    Path("stale-0.txt").write_text("new 0")
dist.init_process_group()
assert Path("stale-0.txt").read_text() == "new 0"
model = torch.nn.parallel.DistributedDataParallel(make_model())
errors(model, [RANK]).mean().backward()
make_optimizer(model).step()

if RANK == 0:
    for name in ("v1", "draft"):
        Path(name).mkdir()
    torch.save("the weights", "v1/w.pt")
    Path("latest").symlink_to("v1")
dist.barrier()
Path(f"draft/{RANK}").touch()
if RANK == 1:
    assert Path("latest/w.pt").exists()
    Path("stale-1.txt").write_text("new 1")
    Path("part").touch()
dist.barrier()
if RANK == 0:
    assert Path("stale-1.txt").read_text() == "new 1"
    Path("part").unlink()
    assert sorted(path.name for path in Path("draft").rename("whole").iterdir()) == ["0", "1"]
    Path("only-0.txt").touch()
