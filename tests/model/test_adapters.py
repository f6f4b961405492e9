"""Adapters on frozen and quantised bases, against the real transformers, peft, bitsandbytes and torchao."""

import copy

import bitsandbytes
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from ignite.engine import Engine
from ignite.handlers import DiskSaver
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

import ignite_zero as zero
from ignite_zero._sharding.stored import parts_of
from ignite_zero._tensors.proxy import ProxyTensor
from tests.support.marks import on_ranks
from tests.support.ranks import rank, world
from tests.support.truth import Pair, batch, seeded, sgd

SHARDED = {"stage": 3, "param_persistence_threshold": 0, "chunk_size": 50_000}
EXACT = {"atol": 0, "rtol": 0}


def llama(**config):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes, **config))


def lora(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))


def tokens(step, of_rank):
    return torch.randint(3, 32, (2, 6), generator=torch.Generator().manual_seed(10 * step + of_rank))


def lm_loss(model, *key):
    return model(input_ids=tokens(*key), labels=tokens(*key)).loss


@torch.no_grad()
def logits(model):
    return model(input_ids=tokens(9, 0)).logits


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def load(kind, folder):
    """The base, quantised as it loads where the library can do that."""
    options = {}
    if kind == "bitsandbytes":
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "load_in_4bit": True}
        options["quantization_config"] = transformers.BitsAndBytesConfig(**four_bits, bnb_4bit_quant_storage="bfloat16")
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(folder, **options)).train()
    for layer in model.get_decoder().layers.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            if kind == "int8":
                quantize_(layer, Int8WeightOnlyConfig())
            else:
                layer.weight = nn.Parameter(to_nf4(layer.weight.data, 64, 16), requires_grad=False)
    return model


def stored_bits(model):
    """Return the bytes of each inner tensor of the base's weights."""
    bits = {}
    for key, value in model.state_dict().items():
        if "lora" not in key:
            for name, part in (parts_of(value) or {"": value}).items():
                bits[key, name] = part.reshape(-1).view(torch.uint8)
    return bits


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    seeded(llama).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("kind", "most_bytes"), [("bitsandbytes", 0.53), ("int8", 1.1), ("nf4", 0.6)])
@on_ranks(2)
def test_a_quantised_base_is_sharded_as_it_is_stored(base, tmp_path, kind, most_bytes):
    pair = Pair(lambda: load(kind, base), sgd, trainable, **SHARDED, max_live_parameters=120_000)
    pair.train(2, lm_loss)
    torch.testing.assert_close(logits(pair.model), logits(pair.plain), atol=2e-5, rtol=0)
    torch.testing.assert_close(stored_bits(pair.model), stored_bits(pair.plain), **EXACT)
    held = zero.memory_stats(pair.model)["device"]["weights"]["current"] * world()
    assert (held - 4 * (2 * 32 * 128 + 3 * 1024)) / (3 * 163_840) < most_bytes  # without embeddings and adapters
    torch.testing.assert_close(logits(copy.deepcopy(pair.model)), logits(pair.model), **EXACT)
    for saver in (zero.ShardedSaver(tmp_path / "sharded"), DiskSaver(tmp_path / "whole", require_empty=False)):
        checkpoint = zero.Checkpoint({"model": pair.model, "optimizer": pair.optimizer}, saver)
        checkpoint(Engine(print))
        with zero.Init(**SHARDED):
            other = load(kind, base)
            early = other.get_decoder().layers[0].mlp.up_proj.weight
            assert isinstance(next(iter(parts_of(early).values()), early), ProxyTensor)  # it was not kept whole
        zero.Checkpoint.load_objects({"model": other}, checkpoint.last_checkpoint)
        torch.testing.assert_close(logits(other), logits(pair.model), **EXACT)
    before = logits(pair.model)
    pair.optimizer.destroy()
    torch.testing.assert_close(logits(pair.model), before, **EXACT)
    lowered = zero.shard(load(kind, base), **SHARDED, precision="bf16")
    torch.testing.assert_close(stored_bits(lowered), stored_bits(pair.plain), **EXACT)


def four_bit_layers_with_biases(compute_dtype):
    layers = [bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=compute_dtype).to("cpu") for _ in range(2)]
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(nn.Linear(8, 64), *layers)


@pytest.mark.parametrize(
    ("compute_dtype", "settings"),
    [(torch.bfloat16, SHARDED), (torch.bfloat16, {"stage": 2}), (torch.float32, SHARDED | {"precision": "bf16"})],
)
@on_ranks(2, stages=())
def test_a_four_bit_layer_may_compute_in_another_dtype_than_its_bias(compute_dtype, settings):
    pair = Pair(lambda: four_bit_layers_with_biases(compute_dtype), sgd, trainable, **settings).train(2)
    inputs = batch(9, 0)
    torch.testing.assert_close(pair.model(inputs).float(), pair.plain(inputs), atol=0.03, rtol=0)


def trainable_nf4():
    layer = nn.Linear(64, 64)
    layer.weight = nn.Parameter(to_nf4(layer.weight.data, 64, 16))
    return layer


@pytest.mark.parametrize(
    ("build", "found"),
    [
        (lambda: bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False), "an Int8Params"),
        (lambda: bitsandbytes.nn.Linear4bit(64, 64), "a Params4bit that is not quantised yet"),
        (trainable_nf4, "a NF4Tensor that is trainable"),
    ],
    ids=["int8", "not quantised", "trainable"],
)
def test_a_format_that_cannot_be_served_is_refused_by_name(build, found):
    layer = build()
    with pytest.raises(ValueError, match=f"'weight' is {found}"):
        zero.shard(layer)


def trained_lora():
    settings = SHARDED | {"param_persistence_threshold": 512, "timeout": 20}
    return Pair(lambda: lora(llama(tie_word_embeddings=True)), sgd, trainable, **settings).train(2, lm_loss)


@on_ranks(2)
def test_rank_0_alone_saves_an_adapter(tmp_path):
    pair = trained_lora()
    if rank() == 0:
        pair.model.save_pretrained(tmp_path)
    dist.barrier()
    torch.testing.assert_close(peft.load_peft_weights(str(tmp_path)), peft.get_peft_model_state_dict(pair.plain))
    pair.check(state=False)


@on_ranks(2)
def test_an_adapters_state_with_the_embeddings_has_ordinary_tensors():
    pair = trained_lora()
    theirs, ours = pair.both(lambda model, _: peft.get_peft_model_state_dict(model, save_embedding_layers=True))
    assert {type(tensor) for tensor in ours.values()} == {torch.Tensor}
    torch.testing.assert_close(theirs, ours)
    pair.check(state=False)


@on_ranks(2)
def test_training_goes_on_after_generating_and_after_disabling_the_adapter():
    def generate(model, _):
        with zero.join(model):
            return model.generate(input_ids=tokens(0, rank()), max_new_tokens=2 + rank(), do_sample=False)

    pair = trained_lora()
    torch.testing.assert_close(*pair.both(generate))
    with pair.plain.disable_adapter(), pair.model.disable_adapter():
        torch.testing.assert_close(logits(pair.model), logits(pair.plain))
    pair.train(1, lm_loss, start=2).check(state=False)


@on_ranks(2)
def test_a_merged_adapter_gives_the_plain_weights_and_keeps_the_tie():
    plain, merged = trained_lora().both(lambda model, _: model.merge_and_unload())
    assert merged.config.tie_word_embeddings
    torch.testing.assert_close(merged.state_dict(), plain.state_dict())


def classifier():
    config = transformers.LlamaConfig(**llama().config.to_diff_dict() | {"pad_token_id": 0})
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="SEQ_CLS", modules_to_save=["norm"])
    return peft.get_peft_model(transformers.LlamaForSequenceClassification(config), adapter)


@on_ranks(2)
def test_the_head_and_other_modules_to_save_are_saved_with_the_adapter(tmp_path):
    pair = Pair(classifier, sgd, trainable, **SHARDED)
    pair.train(1, lambda model, *key: model(input_ids=tokens(*key)).logits.square().mean())
    pair.model.save_pretrained(tmp_path, is_main_process=rank() == 0)
    dist.barrier()
    torch.testing.assert_close(peft.load_peft_weights(str(tmp_path)), peft.get_peft_model_state_dict(pair.plain))


@on_ranks(2)
def test_save_pretrained_holds_the_whole_model_on_the_writing_rank_only(tmp_path):
    pair = Pair(lambda: llama(tie_word_embeddings=True), **SHARDED)
    held = []
    pair.model.register_state_dict_post_hook(lambda _, state, *rest: held.extend(state.values()))
    pair.model.save_pretrained(tmp_path)
    assert {value.device.type for value in held} == {"cpu" if rank() == 0 else "meta"}
    dist.barrier()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), pair.plain.state_dict(), **EXACT)
