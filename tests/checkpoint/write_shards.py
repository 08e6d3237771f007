"""Runs everything that needs several ranks, in one launch, and leaves the results as files for the tests.

    python -m tests.checkpoint.write_shards OUT     # with the tiny models in OUT/models

torch's real FSDP1 and FSDP2 write the shards, through the calls that verl and EasyR1 make. The ranks are forked
after the imports, and talk over gloo on loopback.
"""

import json
import multiprocessing
import os
import re
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardedStateDictConfig, ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from easyr1.checkpoint import tensors
from easyr1.checkpoint.foreign import load_foreign
from easyr1.config.schema import LoraConfig, ModelConfig
from tests.checkpoint.support import LORA, load, with_adapter

# name: (ranks, FSDP version, model, variations)
CASES = {
    "fsdp1_one_rank": (1, 1, "llama", ()),
    "fsdp2_one_rank": (1, 2, "llama", ()),
    "fsdp1_tied": (3, 1, "llama", ("buffer",)),
    "fsdp2_tied": (3, 2, "llama", ("buffer",)),
    "fsdp1_vision": (3, 1, "qwen2_5_vl", ()),
    "fsdp1_state_dict_api": (3, 1, "qwen2_5_vl", ("api",)),
    "fsdp1_old_names": (3, 1, "qwen2_5_vl", ("old_names",)),
    "fsdp2_columns": (3, 2, "llama", ("columns",)),
    "fsdp2_experts": (3, 2, "qwen3_vl_moe", ()),  # 4 experts on 3 ranks: the last has none
    "fsdp1_old_experts": (3, 1, "qwen3_vl_moe", ("old_experts",)),
    "fsdp1_lora": (3, 1, "qwen2_5_vl", ("lora", "old_names")),
    "fsdp2_lora": (3, 2, "qwen2_5_vl", ("lora",)),
    "fsdp1_hybrid": (4, 1, "qwen2_5_vl", ()),
    "fsdp2_hybrid": (4, 2, "llama", ()),
}


def is_layer(module):
    return type(module).__name__.endswith(("DecoderLayer", "VisionBlock"))


def is_unit(module):
    """FSDP1 cannot flatten frozen and trainable weights together, so verl wraps each LoRA factor by itself."""
    return is_layer(module) or (isinstance(module, torch.nn.Linear) and LORA["r"] in module.weight.shape)


def fsdp2(model, mesh, **options):
    for module in [*filter(is_layer, model.modules()), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp1_state(model, mesh, through_api=False):
    strategy = ShardingStrategy.HYBRID_SHARD if mesh and mesh.ndim == 2 else ShardingStrategy.FULL_SHARD
    policy = partial(lambda_auto_wrap_policy, lambda_fn=is_unit)
    model = FSDP(
        model, auto_wrap_policy=policy, sharding_strategy=strategy, device_mesh=mesh, device_id=torch.device("cpu")
    )
    if through_api:
        return get_model_state_dict(model, options=StateDictOptions(cpu_offload=True))
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT, ShardedStateDictConfig(offload_to_cpu=True)):
        return model.state_dict()


def foreign_state(model, version, mesh, variations):
    if "lora" in variations:
        model = with_adapter(model)
    if "buffer" in variations:  # as transformers stored it before 4.31
        model.model.rotary_emb._non_persistent_buffers_set.discard("inv_freq")
    if "old_experts" in variations:  # as transformers 4.57 held them
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.data = parameter.data.transpose(1, 2).contiguous()
    if version == 1:
        state = fsdp1_state(model, mesh, "api" in variations)
    elif "columns" in variations:  # FSDP2 needs these to divide evenly, so a plain DTensor stands in
        state = {name: distribute_tensor(w, mesh, [Shard(w.ndim - 1)]) for name, w in model.state_dict().items()}
    else:
        state = fsdp2(model, mesh).state_dict()
    if "old_names" in variations:  # as before transformers 4.52
        state = {re.sub(r"model\.(?=visual\.)|language_model\.", "", name): value for name, value in state.items()}
    return state


def save_rank(state, folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


def flat_state(model):
    parameters = {
        name.replace(".default", ""): tensor for name, tensor in model.named_parameters() if tensor.requires_grad
    }
    return {f"model.{name.removeprefix('base_model.model.')}": tensor for name, tensor in parameters.items()}


def zeroed(state):
    for tensor in state.values():
        tensors.local_part(tensor).zero_()
    return state


def keep_whole(state, path):
    """Each rank's own view, gathered by torch."""
    whole = {name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for name, tensor in state.items()}
    torch.save({name: tensor.detach() for name, tensor in whole.items()}, f"{path}_rank_{dist.get_rank()}.pt")


def our_state(out, mesh):
    state = flat_state(fsdp2(load(out / "models/qwen3_vl_moe"), mesh))
    moments = {f"optimizer.{name}.exp_avg": 2 * tensor.detach() for name, tensor in state.items() if "experts" in name}
    return state | moments | {"optimizer.step": torch.tensor(7.0), "frozen": torch.arange(5).bfloat16()}


def our_format(out, mesh, world):
    group, state = dist.new_group(backend="gloo"), our_state(out, mesh)
    keep_whole(state, out / f"saved_{world}")
    future = tensors.start_save(state, out / f"ours_{world}/actor", group)
    zeroed(state)  # the next step, under way while the save is
    future.result()
    for writer in (3, 4, 1):
        if (out / f"ours_{writer}").exists():
            tensors.load(zeroed(state), out / f"ours_{writer}/actor", group)
            keep_whole(state, out / f"loaded_{writer}_on_{world}")
    if world == 3 and Path("/dev/full").exists():
        if dist.get_rank() == 1:
            (out / "full").mkdir()
            (out / "full/__1_0.distcp").symlink_to("/dev/full")
        dist.barrier()
        error = None
        try:
            tensors.finish_save(tensors.start_save(state, out / "full", group))
        except OSError as failure:
            error = failure
        tensors.start_save(state, out / "after_full", group).result()
        (out / f"full_rank_{dist.get_rank()}.json").write_text(json.dumps([type(error).__name__, error.errno]))


def continue_foreign(out, mesh):
    for case in ("fsdp1_old_experts", "fsdp1_lora"):
        base = out / "models" / CASES[case][2]
        lora = LoraConfig(LORA["r"], LORA["lora_alpha"]) if "lora" in case else LoraConfig()
        state = zeroed(flat_state(fsdp2(with_adapter(load(base)) if lora.rank else load(base), mesh)))
        load_foreign(state, out / case, ModelConfig(str(base), lora=lora))
        keep_whole(state, out / f"continued_{case}")


def run_rank(out, rank, world):
    rendezvous = f"file://{out}/rendezvous_{world}"
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=5), world, rank)
    shape, names = ((2, 2), ("ddp", "fsdp")) if world == 4 else ((world,), ("fsdp",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for case, (ranks, version, family, variations) in CASES.items():
        if ranks == world:
            save_rank(foreign_state(load(out / "models" / family), version, mesh, variations), out / case)
    our_format(out, mesh, world)
    if world == 3:
        save_rank(fsdp1_state(load(out / "models/llama"), mesh=None), out / "no_mesh")
    if world == 4:
        save_rank({"w": distribute_tensor(torch.ones(4, 4), mesh, [Shard(0), Shard(1)])}, out / "tensor_parallel")
        continue_foreign(out, mesh)
    dist.barrier()
    dist.destroy_process_group()


def main(out):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hf.logging.disable_progress_bar()
    with_adapter(load(out / "models/qwen2_5_vl"))  # imports what the ranks would each import
    for world in (3, 4, 1):
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run_rank, args=(out, rank, world), daemon=True) for rank in range(world)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
            if process.exitcode:
                sys.exit(f"A rank of {world} failed.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
