"""The memory that is left under the limits of cgroups."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from graphtap.support import memory

GB = 10**9
V1 = "memory/slurm/job"
CASES = {
    "v2, on a parent": (
        "0::/slurm/job/step",
        {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 5 * GB},
        4 * GB,
    ),
    "v2, shared with other processes": (
        "0::/a/b",
        {
            "a/b/memory.max": 6 * GB,
            "a/memory.max": 8 * GB,
            "a/memory.stat": f"anon {5 * GB}\nfile {2 * GB}",
        },
        3 * GB,
    ),
    "v1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/",
        {
            f"{V1}/step/memory.limit_in_bytes": 2**63 - 4096,
            f"{V1}/memory.limit_in_bytes": 7 * GB,
            f"{V1}/memory.stat": f"rss 0\ntotal_rss {2 * GB}",
        },
        5 * GB,
    ),
    "a container's root": ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": 3 * GB}, 2 * GB),
    "no limit": ("0::/a", {"b/memory.max": GB}, 100 * GB),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_of_any_enclosing_cgroup_counts(monkeypatch, case):
    own, files, expected = CASES[case]
    for name, content in {"own": own, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_CGROUPS", Path())
    monkeypatch.setattr(memory, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GB, vms=0))
    assert memory.available() == expected
