"""What building under Init costs a rank, and the loaders that work inside it."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._comm.link import Link
from tests.support import simulated
from tests.support.marks import on_ranks
from tests.support.memory import peak_growth
from tests.support.ranks import rank, world
from tests.support.truth import TIGHT, assert_same_weights, seeded

WIDTH = 128
SMALL_CHUNKS = {"chunk_size": 20_000, "param_persistence_threshold": 0}


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(12)))


def initialised_by_its_parent():
    """As in GPT-2 and timm's models: a second pass draws the weights anew, and a third scales them."""
    model = stack()
    for layer in model:
        nn.init.trunc_normal_(layer.weight, std=0.02)
        layer.weight.data[0].zero_()
        nn.init.zeros_(layer.bias)
    for layer in model:
        layer.weight.data.div_(3)
    return model


@contextlib.contextmanager
def counting_received_bytes():
    sizes = []
    receive = Link.receive

    def count(link, tensor, *args):
        sizes.append(tensor.nbytes)
        return receive(link, tensor, *args)

    with mock.patch.object(Link, "receive", count):
        yield sizes


@pytest.mark.parametrize("build", [stack, initialised_by_its_parent])
@on_ranks(3)
def test_a_rank_receives_no_more_than_its_shards(build):
    plain = seeded(build)
    torch.manual_seed(rank())
    with counting_received_bytes() as sizes, zero.Init(**SMALL_CHUNKS):
        model = build()
    assert_same_weights(model, plain, atol=0)
    assert sum(sizes) / sum(parameter.nbytes for parameter in plain.parameters()) < 1.1 / 3


@on_ranks(3)
def test_rank_0s_values_count_where_the_ranks_differ():
    def build(of_rank):
        model = stack()
        order = torch.randperm(WIDTH, generator=torch.Generator().manual_seed(of_rank))
        for layer in model:
            layer.weight.data.copy_(torch.eye(WIDTH)[order])
        for layer in model:
            layer.weight.data.add_(of_rank + 1)
        return model

    with zero.Init(**SMALL_CHUNKS):
        model = seeded(lambda: build(rank()))
    assert_same_weights(model, seeded(lambda: build(0)), atol=0)


@pytest.mark.parametrize("depth", [1, 12])
@on_ranks(2)
def test_a_tie_through_a_new_parameter_is_refused(depth):
    with pytest.raises(ValueError, match="same memory.*assign the Parameter itself"), zero.Init(**SMALL_CHUNKS):
        model = stack()[:depth].append(nn.Linear(WIDTH, WIDTH))
        model[-1].weight = nn.Parameter(model[0].weight)


def save_language_model(folder, kind, layers, width):
    from transformers import AutoConfig, AutoModelForCausalLM

    experts = {"num_local_experts": 4, "intermediate_size": width} if kind == "mixtral" else {}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = AutoConfig.for_model(kind, vocab_size=64, num_hidden_layers=layers, **sizes | experts)
    model = seeded(lambda: AutoModelForCausalLM.from_config(config))
    if rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return model


@on_ranks(1, devices=["sim"], check_races=False)
def test_a_device_map_takes_no_room_for_the_whole_model(tmp_path):
    from transformers import AutoModelForCausalLM

    plain = save_language_model(tmp_path, "llama", layers=12, width=64)
    simulated.set_limit(torch.sim.memory_allocated() + sum(weight.nbytes for weight in plain.parameters()) // 2)
    try:
        with zero.Init(device="sim", offload_params="cpu", **SMALL_CHUNKS):
            model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": "sim:0"}, use_kernels=False)
    finally:
        simulated.set_limit(None)
    assert_same_weights(model, plain, atol=0)


def peak_of_loading(folder, kind, four_bits):
    """Return the growth of the process as a share of the file."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def load(name):
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if four_bits else {}
        with zero.Init(chunk_size=1 << 20):
            AutoModelForCausalLM.from_pretrained(folder / name, **options)

    save_language_model(folder / "small", kind, layers=1, width=64)
    load("small")  # imports are not the model's cost
    save_language_model(folder / "large", kind, layers=16, width=512)
    return peak_growth(lambda: load("large")) / (folder / "large" / "model.safetensors").stat().st_size


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("kind", "four_bits", "share"), [("mixtral", False, 0.75), ("llama", True, 0.45)])
def test_converted_weights_take_no_room_for_the_whole_file(ranks, tmp_path, kind, four_bits, share):
    assert max(ranks(2).run(peak_of_loading, tmp_path, kind, four_bits)) < share


@on_ranks(2)
def test_peft_loads_an_adapter_with_low_memory(tmp_path):
    import peft

    def base():
        return seeded(stack)

    plain = peft.get_peft_model(base(), peft.LoraConfig(r=4, target_modules=["0", "5"], init_lora_weights=False))
    plain.save_pretrained(tmp_path / str(rank()))
    with zero.Init(**SMALL_CHUNKS):
        model = peft.PeftModel.from_pretrained(base(), tmp_path / str(rank()), low_cpu_mem_usage=True)
    assert_same_weights(model, plain, atol=0)


@on_ranks(2)
def test_diffusers_loads_a_model_sharded(tmp_path):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    plain = seeded(lambda: diffusers.UNet2DModel(norm_num_groups=4, layers_per_block=1, **blocks))
    plain.save_pretrained(tmp_path / str(rank()))
    with zero.Init(**TIGHT | {"max_live_parameters": None}):
        model = diffusers.UNet2DModel.from_pretrained(tmp_path / str(rank()))
    assert_same_weights(model, plain, atol=0)
    held = zero.memory_stats(model)["device"]["weights"]["current"]
    assert held < 1.3 * sum(weight.nbytes for weight in plain.parameters()) / world()
