"""CUDA and ROCm: a Triton kernel writes readings into a ring on the device, in eager mode and from
inside CUDA graphs. Triton is imported only once a tensor needs it.

`rings` chooses between the kernel and array operations. `ring` gives each reading a row, and copies
the rows to the host once a step. `launches` starts `kernel`, which is built from `scan` and
`counting`. `taps` and `script` serve CUDA graphs, and `keeping` serves a rule's dump.
"""
