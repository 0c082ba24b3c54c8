"""The engines that `--scheduler` chooses among."""

from planner.deployment import Pool
from planner.engines.engine import Engine
from planner.engines.sarathi import SARATHI
from planner.engines.sglang import SGLANG
from planner.engines.textbook import DYNAMIC, ORCA, STATIC
from planner.engines.tgi import TGI
from planner.engines.trtllm import TRTLLM
from planner.engines.vllm import VLLM
from planner.errors import unknown

ENGINES = {
    engine.name: engine for engine in (VLLM, SGLANG, TRTLLM, TGI, SARATHI, ORCA, DYNAMIC, STATIC)
}
SCHEDULERS = tuple(ENGINES)


def find_engine(name: str) -> Engine:
    if name not in ENGINES:
        raise unknown("--scheduler", name, ENGINES)
    return ENGINES[name]


def engine_of(pool: Pool) -> Engine:
    return find_engine(pool.scheduler)


def sorts_for_top_p(pool: Pool) -> bool:
    """Whether this engine, at this version, sorts the vocabulary to sample with top-p."""
    engine = engine_of(pool)
    return engine.sorts_for_top_p(engine.release(pool.engine_version))
