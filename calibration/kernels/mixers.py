"""The kernels of latent, sparse and recurrent layers."""

from calibration.kernels.operation import Operation

OPERATIONS: dict[str, Operation] = {}
