"""With this folder on PYTHONPATH, a process has two pretend GPUs."""

import simulated_cuda

simulated_cuda.install()
