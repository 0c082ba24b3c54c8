"""Fits the bundled kernel profiles, one for each GPU and engine.

python -m calibration.kernels.bundle REFERENCE_DATA [GPU ...]
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from calibration.kernels.fit import fit_tables, newest
from calibration.kernels.tables import read_tables
from planner.cost.bundled import ENGINES, FOLDER, profile_name
from planner.cost.profile import Profile

COMMAND = "Regenerate with `make profiles`."
CREDIT = (
    "Kernel times: NVIDIA, ai-dynamo/aiconfigurator at 095f58a5 and ai-dynamo/aisimulate "
    "0.13.0.dev202610270000000085, Apache-2.0."
)
FOLDERS = {
    **{gpu: f"{gpu}_sxm" for gpu in ("a100", "h100", "h200", "b200", "b300")},
    **{gpu: gpu for gpu in ("l40s", "gb200", "gb300")},
    "rtx-pro-6000": "rtx_pro_6000_server",
}


def kernel_profiles(data: Path, gpu: str) -> Iterator[Profile]:
    for engine in ENGINES:
        paths = sorted(data.glob(f"kernels*/{FOLDERS[gpu]}/*/{engine}/*/*.parquet"))
        tables = dict(table for path in paths for table in read_tables(path, gpu))
        profile = fit_tables([(run, tables[run]) for run in newest(tables)])
        provenance = (CREDIT, *profile.provenance, COMMAND)
        yield replace(profile, name=profile_name(gpu, engine), provenance=provenance)


def write_profiles(data: Path, gpus: Sequence[str] = ()) -> None:
    for gpu in gpus or FOLDERS:
        for profile in kernel_profiles(data, gpu):
            (FOLDER / f"{profile.name}.json").write_text(profile.to_json())


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    write_profiles(Path(sys.argv[1]), sys.argv[2:])
