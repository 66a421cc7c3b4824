"""optimum-habana imports this name. Its fused kernels are not simulated."""

FusedSDPA = None
