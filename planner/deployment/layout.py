"""How one replica's model is spread over GPUs."""

from dataclasses import dataclass

from planner.catalog.split import Split
from planner.deployment.setting import setting


@dataclass(frozen=True)
class ParallelLayout:
    tp: int = setting(1, "GPUs that share each layer.", "tensor_parallel_size", within=(1, 64))
    pipeline_parallel_size: int = setting(
        1,
        "Stages that a replica's layers are split into, each on its own GPUs.",
        "pp",
        within=(1, 64),
    )
    data_parallel_size: int = setting(
        1,
        "Ranks of a replica, each with its own requests, that share its experts.",
        "dp",
        within=(1, 256),
    )
    enable_expert_parallel: bool = setting(False, "Deal whole experts to the GPUs of a replica.")
    expert_parallel_size: int | None = setting(
        None,
        "Deal them to this many groups of its GPUs, each of which slices its own.",
        within=(1, 16_384),
    )

    @property
    def split(self) -> Split:
        tp, dp = self.tp, self.data_parallel_size
        ep = self.expert_parallel_size or (tp * dp if self.enable_expert_parallel else 1)
        return Split(tp, dp, ep, self.pipeline_parallel_size)

    @property
    def gpus_per_replica(self) -> int:
        return self.split.gpus
