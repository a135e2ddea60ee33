"""Megatron-Core's conventions without the library, whose optimizers need CUDA: `main_grad` beside a
meaningless `grad`, and masters that each rank holds a stretch of."""

import sys
from types import ModuleType, SimpleNamespace

import torch
from torch import distributed, nn

LIMIT = 100


class Float16Module(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


class DistributedDataParallel(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        for weight in module.parameters():
            weight.main_grad = torch.zeros_like(weight)
            weight.register_post_accumulate_grad_hook(self._accumulate)

    def forward(self, x):
        return self.module(x)

    def _accumulate(self, weight):
        weight.main_grad.copy_(weight.grad / distributed.get_world_size())
        distributed.all_reduce(weight.main_grad)
        weight.grad.fill_(torch.nan)


class Clipping:
    def clip_grad_norm(self, limit):
        masters = [master for group in self.optimizer.param_groups for master in group["params"]]
        for master in masters:
            master.grad.clamp_(-limit, limit)


class Float16OptimizerWithFloat16Params(Clipping):
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.float16_groups = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.main_param = weight.detach().clone()
            group["params"] = [weight.main_param for weight in group["params"]]

    def step(self):
        weights = [weight for group in self.float16_groups for weight in group]
        for weight in weights:
            weight.main_param.grad, weight.grad = weight.main_grad, None
        self.clip_grad_norm(LIMIT)
        self.optimizer.step()
        for weight in weights:
            weight.data.copy_(weight.main_param)
        return True, None, None


class DistributedOptimizer(Clipping):
    def __init__(self, optimizer):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self.optimizer, self.data_parallel_group = optimizer, distributed.group.WORLD
        self.buffers, self.model_param_gbuf_map = [SimpleNamespace(params=weights)], {}
        size = -(-sum(weight.numel() for weight in weights) // distributed.get_world_size())
        first = size * distributed.get_rank()
        for weight in weights:
            start, end = max(first, 0), min(first + size, weight.numel())
            if start < end:
                self.model_param_gbuf_map[weight] = SimpleNamespace(start=start, end=end)
                weight.main_param = weight.detach().view(-1)[start:end].clone()
            first -= weight.numel()
        self.model_float16_groups, self.model_fp32_groups = [], []
        for group in optimizer.param_groups:
            own = [weight for weight in group["params"] if weight in self.model_param_gbuf_map]
            self.model_float16_groups.append(own)
            self.model_fp32_groups.append([])
            group["params"] = [weight.main_param for weight in own]

    def _get_model_param_range_map(self, weight):
        return {"param": self.model_param_gbuf_map[weight]}

    def step(self):
        for weight, own in self.model_param_gbuf_map.items():
            weight.main_param.grad = weight.main_grad.view(-1)[own.start : own.end]
        self.clip_grad_norm(LIMIT)
        self.optimizer.step()
        for weight in self.buffers[0].params:
            weight.data.zero_()
            if own := self.model_param_gbuf_map.get(weight):
                weight.data.view(-1)[own.start : own.end] = weight.main_param
            distributed.all_reduce(weight.data)
            weight.grad = None
        return True, None, None


class FP32Optimizer(Clipping):
    def step(self): ...


class ChainedOptimizer:
    def step(self): ...


for name in ("distributed", "optimizer", "transformer.module"):
    sys.modules[f"megatron.core.{name}"] = module = ModuleType(name)
    vars(module).update({key: x for key, x in globals().items() if isinstance(x, type)})
