"""A stand-in for NVIDIA GPUs, at the driver's seam. CONTRIBUTING.md says what it can and cannot show.

`driver/` answers CUDA, NCCL and NVML on host memory. `site/` makes every CUDA operator of torch run the CPU's on the
same bytes. Everything above that is torch's own CUDA build. `machines.py` describes the hardware and its faults.
"""
