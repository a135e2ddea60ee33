"""Compiles the kernel for one GPU, with the arguments that `launches` really passes."""

import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from debug_agent.adapters.torch.cuda import kernel, launches
from debug_agent.adapters.torch.cuda.sources import Source

name = sys.argv[1]
target = GPUTarget("hip", name, 64) if "gfx" in name else GPUTarget("cuda", int(name[3:]), 32)
backend, compiled = make_backend(target), []


def compile_only(function, *args, grid, warmup, **kwargs):
    bind = create_function_from_signature(function.signature, function.params, backend)
    options, *source = function._pack_args(backend, kwargs, *bind(*args, **kwargs))
    compiled.append(triton.compile(ASTSource(function, *source), target, vars(options)))


for entry in (kernel.measure, kernel.measure_captured, kernel.measure_many):
    entry.run = partial(compile_only, entry)

# Each GPU compiles all three entry points, and together they cover each way of reading.
other = {
    "sm_80": Source(2, 6, torch.int64, (2, 3), (1, 5)),
    "sm_90": Source(2, 2**32, torch.float32, (2**31, 2), (2, 0)),
    "sm_100": Source(16, 6, torch.float8_e4m3fn, None, None),
    "gfx942": Source(2, 6, torch.float16, (2, 3), (16, 5)),
}[name]
at = launches.Addresses(2**40, 2**41, 2**42)
launches.measure(Source(2**43, 1, torch.bfloat16, None, None), at, 0, 1, False, False, None)
launches.measure_many(torch.zeros(1), 1, torch.float32, at, 1, 1, (0, 0))
counting = at._replace(histograms=(2**44, 0))
launches.measure_captured(other, counting, 8, 16)
if name == "sm_90":
    launches.measure(
        Source(2**43, 1, torch.bfloat16, None, None), counting, 0, 1, False, False, None
    )
if name == "gfx942":
    launches.measure_many(torch.zeros(1), 1, torch.float32, counting, 1, 1, (0, 0))

assert "tt.histogram" in compiled[-1].asm["ttir"]
assert all(each.asm["hsaco" if "gfx" in name else "cubin"] for each in compiled)
for dense in compiled[:2]:  # 16 bytes a load, or it could not keep up with memory
    assert "tt.histogram" not in dense.asm["ttir"], "nobody has asked for one"
    code = dense.asm["amdgcn" if "gfx" in name else "ptx"]
    assert code.count("global_load_dwordx" if "gfx" in name else "ld.global.v4") >= 4
