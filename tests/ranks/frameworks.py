"""Training on other people's engines, as far as they run on a CPU."""

import contextlib
import importlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from ranks.engines import network
from ranks.programs import batches, with_phantom
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.functional import cross_entropy


def deepspeed(rank, fault=None, *, stage):
    import deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    # Its shared-memory collectives would take minutes to compile. Without them it uses gloo.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None  # of the last job
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20, **buckets},
    }
    optimizer = torch.optim.AdamW((model := network()).parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for inputs, labels in batches(2, 16, seed=rank):
        for x, y in zip(inputs, labels, strict=True):
            logits = engine(x.bfloat16()).float()
            engine.backward(with_phantom(cross_entropy(logits, y), logits, fault))
            engine.step()
    masters = [group["params"][0].detach() for group in optimizer.param_groups if group["params"]]
    return torch.nn.ParameterList(masters or engine.optimizer.fp32_partitioned_groups_flat)


def torchtitan(rank, fault=None):
    """Two layers of its debug model, under its own plan: tensor, sequence and loss parallelism with
    selective checkpointing and, on four ranks, FSDP2 in bfloat16."""
    from torchtitan.config import JobConfig
    from torchtitan.distributed import ParallelDims, parallel_dims, utils
    from torchtitan.models import llama3

    parallel_dims.device_type = "cpu"  # It takes any machine without an accelerator for CUDA.
    size, sizes = dist.get_world_size(), vars(llama3.llama3_args["debugmodel"])
    layout = ParallelDims(1, size // 2, cp=1, tp=2, pp=1, ep=1, etp=1, world_size=size)
    model = llama3.Transformer(llama3.TransformerModelArgs(**sizes | {"n_layers": 2}))
    with torch.no_grad():
        model.init_weights()
    llama3.parallelize_llama(model, layout, JobConfig())
    for module in (module for module in model.modules() if isinstance(module, FSDPModule)):
        module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
    for _, tokens in batches(2, 16, seed=rank // 2):
        optimizer.zero_grad()
        with loss_parallel():
            logits = model(tokens).flatten(0, 1).float()
            if fault == "phantom":
                logits = logits + ((2.0**30 + logits) - 2.0**30)  # phantom
            total = cross_entropy(logits, tokens.flatten().roll(1), reduction="sum")
            (total / (tokens.numel() * size // 2)).backward()
        utils.clip_grad_norm_(list(model.parameters()), 1.0, foreach=True)
        optimizer.step()
    return model


def megatron(rank, fault=None):
    """Megatron-Core's GPT model without Transformer Engine, in two tensor-parallel halves."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    with (
        # It allocates its buffers on the current GPU, and forks that GPU's generator for dropout.
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch.object(type(tensor_parallel.get_cuda_rng_tracker()), "fork", nothing),
        contextlib.ExitStack() as stack,
    ):
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        stack.callback(parallel_state.destroy_model_parallel)
        config = TransformerConfig(
            num_layers=2,
            hidden_size=32,
            num_attention_heads=4,
            tensor_model_parallel_size=2,
            use_cpu_initialization=True,
            attention_dropout=0.0,
            qk_layernorm=True,
        )
        model = GPTModel(config, get_gpt_layer_local_spec(qk_layernorm=True), 8, 16)
        shared = [
            w for name, w in model.named_parameters() if "_layernorm" in name and "ion." in name
        ]
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
        positions, mask = torch.arange(16).expand(2, -1), torch.ones(1, 1, 16, 16).triu(1).bool()
        for _, tokens in batches(2, 16):
            optimizer.zero_grad()
            losses = model(2 * tokens, positions, mask, labels=tokens.roll(1))  # model
            with_phantom(losses.mean(), model.decoder.final_layernorm.weight, fault).backward()
            for weight in shared if fault != "unsummed" else ():
                dist.all_reduce(weight.grad)
            optimizer.step()
    return model


def nothing(*_):
    return contextlib.nullcontext()
