"""The fleet to start: a plan's deployment, and the name that its objects go by."""

import hashlib
import json
import re
from dataclasses import dataclass, fields, replace
from os.path import exists  # unlike Path's method, it never raises
from pathlib import Path
from typing import Any

from planner.catalog.gpus import GPUS, Gpu
from planner.deployment import Deployment
from planner.deployment.spec import RANK_ROUTERS
from planner.engines import Engine, engine_of
from planner.engines.gateways import Gateway, gateway_for
from planner.engines.servers.fleet import UNTOLD

PORT = 8000  # of every server, and of the router
# With a pool's name, LeaderWorkerSet's indices and a revision, it must fit in a label's 63.
_LONGEST_NAME = 36


@dataclass(frozen=True)
class Fleet:
    name: str  # fit for Kubernetes, Compose, a shell and PromQL
    deployment: Deployment

    @property
    def engine(self) -> Engine:
        return engine_of(self.deployment)

    @property
    def pools(self) -> list[Deployment]:
        return [pool for pool in (self.deployment.prefill_pool, self.deployment) if pool]

    @property
    def gateway(self) -> Gateway | None:
        """None if there is nothing to choose among."""
        main = self.deployment
        chooses_ranks = main.split.dp > 1 and main.router in RANK_ROUTERS
        if main.replicas > 1 or main.prefill_replicas or main.autoscale or chooses_ranks:
            return gateway_for(main.scheduler, bool(main.prefill_replicas))
        return None

    @property
    def local_paths(self) -> list[str]:
        """The checkpoints that are on disk, and not on Hugging Face."""
        main = self.deployment
        sources = (main.model.source if main.model else None, main.speculative_model)
        return list(dict.fromkeys(s for s in sources if s and s.startswith("/")))

    def assumed(self, **more: Any) -> str:
        """What no server is told, for --from-server to read back."""
        defaults = {item.name: item.default for item in fields(Deployment)}
        stated = {name: getattr(self.deployment, name) for name in UNTOLD}
        for name, gpu in list(stated.items()):
            if isinstance(gpu, Gpu):  # a datasheet has no name that could be read back
                stated[name] = gpu.name if GPUS.get(gpu.name) == gpu else None
        return json.dumps({k: v for k, v in stated.items() if v != defaults[k]} | more)


def fleet_of(name: str, deployment: Deployment) -> Fleet:
    """A container has another working folder, so paths become absolute."""
    if (model := deployment.model) and model.source:
        deployment = replace(deployment, model=replace(model, source=_absolute(model.source)))
    if head := deployment.speculative_model:
        deployment = replace(deployment, speculative_model=_absolute(head))
    return Fleet(_slug(name), deployment)


def pool_name(pool: Deployment) -> str:
    return pool.role or "server"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _absolute(source: str) -> str:
    return str(Path(source).resolve()) if exists(source) else source  # noqa: PTH110


def _slug(name: str) -> str:
    """An RFC 1035 label. Where part of the name is lost, a digest keeps two names apart."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if not slug[:1].isalpha():
        slug = f"llm-{slug}".rstrip("-")
    if len(slug) > _LONGEST_NAME or not name.isascii():
        return f"{slug[: _LONGEST_NAME - 7].rstrip('-')}-{digest(name)[:6]}"
    return slug
