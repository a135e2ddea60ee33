import torch
import tvm
from torch_model import Net
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program
from weights import BATCHES, runs

from debug_agent import adapters
from debug_agent.adapters.tvm import instrument_module

for run, weights in runs():
    program = torch.export.export(Net(weights), (torch.from_numpy(BATCHES[0]),))
    mod = instrument_module(from_exported_program(program))
    vm = relax.VirtualMachine(tvm.compile(relax.get_pipeline("zero")(mod), "llvm"), tvm.cpu())
    adapters.attach(run=run, required=True)
    for batch in BATCHES:
        vm["main"](tvm.runtime.tensor(batch))
    adapters.detach()
