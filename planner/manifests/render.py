"""A plan's manifests as text."""

import io
import re
import textwrap
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from planner.engines import deploy
from planner.engines.servers.fleet import KUBERNETES_FILE
from planner.manifests.alerts import alert_notes, monitoring, rule_file
from planner.manifests.compose import compose_file, compose_notes
from planner.manifests.containers import container_notes
from planner.manifests.contents import (
    ALERTS_FILE,
    COMPOSE_FILE,
    MONITORING_FILE,
    NOT_RUN,
    check_engine,
    contents,
)
from planner.manifests.fleet import PORT, Fleet, fleet_of
from planner.manifests.folder import signed
from planner.manifests.kubernetes import kubernetes_notes, objects
from planner.manifests.router import router_notes
from planner.sizing.plan import default_name
from planner.sizing.results.plan import CapacityPlan

_IMAGES = "The images' tags follow their projects' naming, and none was pulled to check it."
_HISTOGRAMS = (
    "Rates count the requests that ended, which a saturated fleet caps. Percentiles are "
    "interpolated within the engine's buckets, so they are exact only at a bucket's edge."
)


@dataclass(frozen=True)
class Manifests:
    files: dict[str, str]  # by name
    notes: list[str]  # where they depart from the plan, and what they need; also in the files

    def zipped(self) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, text in self.files.items():
                archive.writestr(name, text)
        return buffer.getvalue()


def manifests_of(plan: CapacityPlan) -> Manifests:
    fixed, fleet, doubts = _fleets(plan)
    main = fleet.deployment
    shared = [*container_notes(fleet), *router_notes(fleet)]
    of_cluster, of_alerts = [*doubts, *kubernetes_notes(fleet)], [*alert_notes(fleet, plan)]
    gpus = " and ".join(dict.fromkeys(p.gpu.label for p in fleet.pools if p.gpu)) or "the planned"
    cluster = (
        f"Start it with `kubectl apply -f {KUBERNETES_FILE}`. Clients use the Service "
        f"{fleet.name}, on port {PORT}, with no key. A gated model needs the Secret hf-token, "
        "with the key token.",
        f"If your cluster has other GPUs than {gpus}, add a nodeSelector. Each new pod downloads "
        "its weights, unless you give the volume `weights` a claim.",
    )
    operator = (
        f"Apply it with `kubectl apply -f {MONITORING_FILE}`. Your Prometheus may select these "
        "objects by a label, such as `release`; add it."
    )
    plain = (
        "List it under `rule_files`. Give the servers' targets the labels "
        f"fleet={fleet.name} and pool={'prefill or decode' if main.role else 'server'}."
    )
    files = {
        KUBERNETES_FILE: _text(objects(fleet), [*cluster, _IMAGES, *shared, *of_cluster]),
        MONITORING_FILE: _text(monitoring(fleet, plan), [operator, _HISTOGRAMS, *of_alerts]),
        ALERTS_FILE: _text([rule_file(fleet, plan)], [plain, _HISTOGRAMS, *of_alerts]),
    }
    of_compose = ["There is no Compose file, since a replica or the two pools span nodes."]
    if COMPOSE_FILE in contents(plan):
        of_compose = [*compose_notes(fixed)]
        of_compose += ["Compose cannot scale, so it has the fixed fleet."] if main.autoscale else []
        usage = f"Start it with `docker compose up`. It listens on 127.0.0.1:{PORT}, with no key."
        files[COMPOSE_FILE] = _text([compose_file(fixed)], [usage, _IMAGES, *shared, *of_compose])
    return Manifests(files, [NOT_RUN, *shared, *of_cluster, *of_alerts, *of_compose])


def _fleets(plan: CapacityPlan) -> tuple[Fleet, Fleet, list[str]]:
    """The recommended fleet, the same under any scaling rule that holds, and notes."""
    recommended = plan["recommended"]
    check_engine(recommended["scheduler"])
    # A default name ends in a digest of the question, and the next plan should replace this one.
    if (name := plan.get("name") or "") in ("", default_name(plan)):
        name = recommended["model"] or "llm"
    fixed = fleet_of(name, deploy(recommended["settings"]))
    if not (scaling := plan.get("autoscaling")):
        return fixed, fixed, []
    if not scaling["met"]:
        return fixed, fixed, ["The scaling rule misses the SLO, so this is the fixed fleet."]
    start = scaling["start_replicas"]
    scaled = {**recommended["settings"], "autoscale": scaling["rule"], "replicas": start}
    return fixed, fleet_of(name, deploy(scaled)), []


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Go's parsers read more as numbers and switches than PyYAML does, such as 1e5 and y.
        doubtful = re.fullmatch(r"[yn]|[-+]?[\d.][\da-fxo_.:+-]*", data, re.IGNORECASE)
        style = "|" if "\n" in data else "'" if doubtful else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _text(documents: Iterable[Mapping[str, Any]], notes: Iterable[str]) -> str:
    # A note may quote a user, and only printable ASCII is sure to stay inside a comment.
    lines = (
        textwrap.fill(
            note.encode("unicode_escape").decode(),
            100,
            initial_indent="# - ",
            subsequent_indent="#   ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        for note in (NOT_RUN, *notes)
    )
    body = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=10**6)
    return signed("\n".join([*lines, body]))
