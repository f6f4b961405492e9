"""The peak that ``estimate`` predicts, against the one measured on the simulated device with the real libraries.

The tests run a few cases. ``python -m tests.cli.peaks`` runs each with every stage and placement.
"""

import contextlib
import functools
import gc
import io
import json
import sys
import tempfile
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero
from ignite_zero._cli import main
from tests.support import simulated
from tests.support.ranks import Ranks

CASES = [
    "--ranks 2 --length 16",
    "--ranks 2 --length 128 --batch-size 4",
    "--ranks 2 --length 128 --batch-size 4 --recompute --precision bf16",
    "--ranks 2 --length 128 --plain-attention --accumulate",
    "--ranks 2 --length 64 --optimizer adamw8bit",
    "--ranks 2 --length 64 --lora 16 --precision bf16",
    "--ranks 2 --length 128 --batch-size 2 --lora 8 --lora-targets q_proj,v_proj --recompute",
    "--ranks 2 --length 128 --batch-size 2 --lora 16 --quantize nf4",
    "--ranks 2 --length 64 --lora 16 --quantize int8",
    "--ranks 1 --length 64 --batch-size 2 --optimizer momentum",
]


def save_config(folder):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "num_attention_heads": 4}
    options = {"num_key_value_heads": 2, "vocab_size": 2000, "architectures": ["LlamaForCausalLM"]}
    transformers.LlamaConfig(**sizes, **options).save_pretrained(folder)


def estimate(words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["estimate", *words.split(), "--json"]) == 0
    return json.loads(output.getvalue())


def value(words, option, default=None):
    return words.split()[words.split().index(option) + 1] if option in words.split() else default


def build(folder, words):
    import transformers

    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    if value(words, "--lora") and value(words, "--precision"):
        model.bfloat16()
    form = value(words, "--quantize")
    if form == "nf4":
        quantise_to_nf4(model)
    if "--recompute" in words:
        for layer in model.model.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    if rank := value(words, "--lora"):
        import peft

        targets = value(words, "--lora-targets", "q_proj,k_proj,v_proj,o_proj,up_proj,gate_proj,down_proj").split(",")
        model = peft.get_peft_model(model, peft.LoraConfig(r=int(rank), target_modules=targets))
    if form == "int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        for layer in model.get_decoder().layers.modules():
            if type(layer) is torch.nn.Linear and not layer.weight.requires_grad:
                quantize_(layer, Int8WeightOnlyConfig())
    return model.train()


def quantise_to_nf4(model):
    import bitsandbytes

    for name, layer in list(model.model.named_modules()):
        if type(layer) is torch.nn.Linear:
            packed = bitsandbytes.nn.LinearNF4(layer.in_features, layer.out_features, False, compress_statistics=True)
            model.model.set_submodule(name, packed.to("cpu"))
            model.is_loaded_in_4bit = True


def optimizer_for(parameters, name):
    if name == "adamw8bit":
        from torchao.optim import AdamW8bit

        return AdamW8bit(parameters)
    return torch.optim.AdamW(parameters) if name == "adamw" else torch.optim.SGD(parameters, momentum=0.9)


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """A GPU picks such a kernel by itself, and the simulated device does not."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def as_one_kernel(peaks, reset):
    """torchao compiles its update into a kernel without temporaries. Here it runs uncompiled, so they are left out."""
    from torchao.optim import adam

    def update(*arguments, uncompiled=adam.single_param_adam):
        peaks.append(torch.sim.max_memory_allocated())
        uncompiled(*arguments)
        reset()

    return mock.patch.object(adam, "single_param_adam", update)


def measure(folder, words, settings):
    """The device's peak in the second step, the first with optimizer state and with weights fetched ahead."""
    gc.collect()
    before = torch.sim.memory_allocated()
    model = build(folder, words)
    inner = optimizer_for(
        [parameter for parameter in model.parameters() if parameter.requires_grad], value(words, "--optimizer", "adamw")
    )
    place = {"device": "sim", "offload_dir": folder if "offload_dir" in settings else None}
    optimizer = zero.ZeroOptimizer(model, inner, **settings | place)
    ids = torch.ones(int(value(words, "--batch-size", 1)), int(value(words, "--length")), dtype=torch.long).to("sim")
    attention = mock.patch("torch.nn.functional.scaled_dot_product_attention", fused_attention)
    peaks = []
    reset = torch.sim.reset_peak_memory_stats

    def note_and_reset(device=None):  # Automatic placement resets the peak too.
        peaks.append(torch.sim.max_memory_allocated())
        reset()

    noting = mock.patch.object(torch.sim, "reset_peak_memory_stats", note_and_reset)
    eager = torch.compiler.set_stance("force_eager")  # the quantising libraries would compile for minutes
    kernel = as_one_kernel(peaks, reset) if "8bit" in words else contextlib.nullcontext()
    with noting, eager, kernel, contextlib.nullcontext() if "--plain-attention" in words else attention:
        for _ in range(2):
            reset()
            peaks.clear()
            optimizer.zero_grad()
            if "--accumulate" in words:
                with optimizer.no_sync():
                    optimizer.backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
            optimizer.backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
            optimizer.step()
    peak = max([*peaks, torch.sim.max_memory_allocated()]) - before
    optimizer.destroy(keep_weights=False)
    return peak


def sweep(cases, rows):
    pools = {size: Ranks(size, simulated.BACKEND, simulated.install) for size in (1, 2)}
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder, pools[1], pools[2]:
        save_config(folder)
        for words in cases:
            print(words)
            for row in estimate(f"{folder} {words}")["rows"][rows]:
                measured = max(pools[int(value(words, "--ranks"))].run(measure, folder, words, row["settings"]))
                error = row["peak"] / measured - 1
                worst = max(worst, abs(error))
                print(f"  {measured / 2**20:6.1f} MiB, predicted {error:+6.1%}  {row['settings']}", flush=True)
    return worst


if __name__ == "__main__":
    from tests.cli import peaks  # so that the ranks find its functions

    sys.exit(peaks.sweep(sys.argv[1:] or CASES, slice(8)) > 0.1)
