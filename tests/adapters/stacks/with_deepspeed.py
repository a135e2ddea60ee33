"""DeepSpeed alone and under Trainer; Accelerate, PEFT and Lightning Fabric. For two ranks."""

import deepspeed
import peft
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch import distributed
from training import BATCH, CLIP, STEPS, Model, adam, batch, loss_of, own_batch, run
from transformers.trainer import Trainer, TrainingArguments

vars(deepspeed.ops)["__compatible_ops__"] = {}  # or it would compile its own collectives
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # PyTorch emulates it on any CPU
distributed.init_process_group("gloo")


def alone(stage, dtype=torch.float32, passes=1, spoil=None, steps=STEPS, **options):
    model = Model()
    config = {
        "train_micro_batch_size_per_gpu": BATCH // 2 // passes,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 0,
        "zero_optimization": zero(stage),
    }
    optimizer = adam(model)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | options)
    for state in optimizer.state.values():  # some of its wrappers step once, to allocate the state
        state["step"].zero_()
    for step in range(steps):
        for x in own_batch(step).to(dtype).chunk(passes):
            if spoil and step == 5:
                spoil(model)
            engine.backward(loss_of(engine(x)))
            engine.step()
    return engine


def zero(stage):
    buckets = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    return {"stage": stage, "stage3_param_persistence_threshold": 5} | dict.fromkeys(buckets, 1000)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * STEPS

    def __getitem__(self, index):
        return {"x": batch(index // BATCH)[index % BATCH], "labels": 0}


def under_trainer(stage):
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero(stage)}
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH // 2,
        max_steps=STEPS,
        max_grad_norm=0,
        learning_rate=0.01,
        optim="adamw_torch",
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        ddp_backend="gloo",
        deepspeed=config | {"gradient_clipping": 0},
    )
    trainer = Trainer(Model(), arguments, train_dataset=Batches())
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage


def with_lora():
    config = peft.LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False)
    return peft.get_peft_model(Model(), config)


def train(model, optimizer, backward):
    for step in range(STEPS):
        optimizer.zero_grad()
        backward(loss_of(model(own_batch(step))))
        optimizer.step()


for name, make in (("accelerate", Model), ("peft", with_lora)):
    with run(name, make()):
        accelerator, model = Accelerator(cpu=True), make()
        train(*accelerator.prepare(model, adam(model)), accelerator.backward)

with run("fabric", Model()):
    fabric = Fabric(
        accelerator="cpu", strategy="ddp", devices=2, plugins=[TorchElasticEnvironment()]
    )
    fabric.launch()
    model = Model()
    train(*fabric.setup(model, adam(model)), fabric.backward)

for stage in (0, 1, 2, 3):
    with run(f"zero{stage}", Model()):
        alone(stage)
with run("zero2-accumulating", Model()):
    alone(2, passes=2)
for stage in (0, 1, 3):
    with run(f"zero{stage}-bfloat16", Model()):
        alone(stage, torch.bfloat16, bf16={"enabled": True})
half = {"dtype": torch.float16, "fp16": {"enabled": True, "initial_scale_power": 8}}
brain = {"dtype": torch.bfloat16, "bf16": {"enabled": True}}
wide = brain | {"data_types": {"grad_accum_dtype": "fp32"}}
# Without ZeRO, DeepSpeed 0.20 divides by a loss scale that it has never multiplied by.
plain = half | {"fp16": {"enabled": True, "initial_scale_power": 0}}
for number, (stage, options) in enumerate([(0, {}), (3, {}), (0, plain), (2, half), (1, wide)]):
    with run(f"clipping{number}", Model()):
        alone(stage, passes=2, steps=1, gradient_clipping=CLIP, **options)
with run("zero2-overflowing", Model()):
    scaler = {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}
    print("skipped", alone(2, torch.float16, fp16=scaler).skipped_steps, flush=True)
with run("zero3-nan", Model()):
    alone(3, spoil=lambda model: setattr(model.act, "forward", torch.sqrt))

for stage in (1, 2, 3):
    AcceleratorState._reset_state(reset_partial_state=True)
    with run(f"trainer-zero{stage}", Model()):
        under_trainer(stage)
