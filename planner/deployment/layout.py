"""How one replica's model is spread over GPUs."""

from dataclasses import dataclass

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
    enable_expert_parallel: bool = setting(False, "Deal whole experts to the GPUs of a replica.")

    @property
    def gpus_per_replica(self) -> int:
        return self.tp * self.pipeline_parallel_size
