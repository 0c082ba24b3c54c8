"""The harness's samples, saved to the database as they are taken."""

from dataclasses import asdict

from calibration.harness.records import Header, Sample
from calibration.steps.importers import run_of
from planner.store.store import Store
from planner.store.tables import Run

ORIGIN = "servecast calibrate run"


class StoreLog:
    run: Run

    def __init__(self, store: Store, fresh: bool = False) -> None:
        self.store, self.fresh = store, fresh

    def resume(self, header: Header) -> set[str]:
        alike = [r for r in self.store.runs(origin=ORIGIN) if r.details["setup"] == header.setup]
        self.run = alike[-1] if alike and not self.fresh else run_of(header, ORIGIN)
        self.store.add_steps(self.run)
        return set(self.store.steps(self.run)["shape"])

    def append(self, sample: Sample) -> None:
        self.store.append_step(self.run, asdict(sample))
