"""The sizes of each kind of parallelism in one replica."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    tp: int = 1  # GPUs that share each layer of one data-parallel rank
    dp: int = 1  # ranks, each with its own requests and KV cache, that share the routed experts
    ep: int = 1  # groups of GPUs among which whole experts are dealt; each group slices its own
    pp: int = 1  # pipeline stages

    @property
    def expert_gpus(self) -> int:
        """Those that hold one layer's routed experts between them."""
        return self.tp * self.dp

    @property
    def gpus(self) -> int:
        return self.expert_gpus * self.pp
