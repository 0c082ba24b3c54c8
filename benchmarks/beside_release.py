"""This checkout beside release 1, in one run: `python -m benchmarks.beside_release`.

Each figure is a whole process, and the least of its rounds. Exits with status 1 if the default
replay takes more CPU or memory than release 1's, or the first run longer than its two builds.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.side_by_side import Command, Usage, measure, ours, tiled
from planner.trace.read import read_trace
from planner.trace.shape import scale_rate

RELEASE = "c744ec2"
CHECKOUT = Path(__file__).resolve().parents[1]
ROUNDS = 7


def unpack_release(folder: Path) -> Path:
    (release := folder / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
    return release


def main(data: Path, folder: Path) -> None:
    release = unpack_release(folder)

    def using(tree: Path, command: Command) -> Usage:
        cache = folder / f"cache-{tree.name}"
        return measure(("env", f"PYTHONPATH={tree}", f"NUMBA_CACHE_DIR={cache}", *command), folder)

    azure = scale_rate(read_trace(data / "traces" / "azure2023_conv.csv"), 10)
    hour, hundred = (tiled(azure, n, folder / f"{n}.csv") for n in (1, 100))
    builds = using(release, ours(hour)).cpu_s
    compiled = using(CHECKOUT, ours(hour)).cpu_s
    builds += using(release, ours(hour, "--replicas 8 --scheduler sglang")).cpu_s
    print(f"{'':<40}{'Release 1':<24}This checkout")
    print(f"{'Compiling everything':<40}{f'{builds:.1f} s':<24}{compiled:.1f} s")

    # Release 1 charged top-p as a sort, which would give it other steps to simulate.
    flags, least = "--replicas 8 --no-top-p-sampling", []
    for work, trace in (
        ("1.9 million requests", hundred),
        ("Mooncake hour", data / "traces" / "mooncake_conversation.jsonl"),
    ):
        trees = (release, CHECKOUT)
        rounds = [[using(tree, ours(trace, flags)) for tree in trees] for _ in range(ROUNDS)]
        then, now = (min(usages) for usages in zip(*rounds, strict=True))
        print(f"{work:<40}{then!s:<24}{now}")
        least.append((then, now))
    then, now = least[0]
    if compiled > builds or now.cpu_s > then.cpu_s or now.peak_mib > then.peak_mib:
        sys.exit("This checkout takes more than release 1.")


if __name__ == "__main__":
    reference = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        main(reference, Path(scratch))
