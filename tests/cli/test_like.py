"""``ignite-zero export --like``: what transformers or peft loads from it computes what the trained model did."""

import json
import os
import weakref

import pytest
import torch

import ignite_zero as zero
from ignite_zero._cli import main, stored_form
from tests.support.checkpoints import save, saver
from tests.support.marks import both_savers

transformers, peft, tokenizers = map(pytest.importorskip, ("transformers", "peft", "tokenizers"))
IDS = torch.arange(1, 9)[None]
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"vocab_size": 20, **sizes, **changes}))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def trained(model, folder, kind="disk", **options):
    """The checkpoint of a model whose trainable weights have all moved."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return save(zero.Checkpoint({"model": model}, saver(kind, folder / "run"), **options), 1)


def with_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "end": 1, "hello": 2}, "?"))
    templates = {"default": "{{ messages[0].content }}", "tool_use": "tools"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates).save_pretrained(folder)
    return templates


@pytest.fixture
def export(tmp_path, capsys):
    """A function that runs ``export --like``, and returns the new folder or the text of the error."""

    def run(checkpoint, *options, like=tmp_path / "like", output=tmp_path / "out"):
        capsys.readouterr()
        status = main([str(argument) for argument in ("export", checkpoint, output, "--like", like, *options)])
        return capsys.readouterr().err if status else output

    return run


def load(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@both_savers
def test_a_model_gets_the_other_ones_files_and_its_own_weights(kind, export, tmp_path):
    llama(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "like", max_shard_size="4KB")
    transformers.GenerationConfig(do_sample=True, temperature=0.3).save_pretrained(tmp_path / "like")
    templates = with_tokenizer(tmp_path / "like")
    model = llama(tie_word_embeddings=True)
    path = trained(model, tmp_path, kind)
    out = export(path)
    loaded = load(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert (tokenizer.encode("hello"), tokenizer.chat_template) == ([2], templates)
    assert loaded.generation_config.temperature == 0.3
    assert [name for name in os.listdir(out) if "safetensors" in name] == ["model.safetensors"]
    assert load(export(path, "--dtype", "fp16", "--force")).dtype == torch.float16


def stored_in(folder):
    """Return the tensors in all of a folder's files."""
    load_file = pytest.importorskip("safetensors.torch").load_file
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def stored_differently(kind):
    """Return a model whose files have other names than its ``state_dict``."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if kind == "qwen2_moe":
        sizes |= {"num_experts": 12, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    if kind == "llava":
        vision = {"model_type": "clip_vision_model", "image_size": 32, **sizes}
        config = transformers.LlavaConfig(vision_config=vision, text_config={"model_type": "llama", **sizes})
        return transformers.LlavaForConditionalGeneration(config)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


@both_savers
@pytest.mark.parametrize("architecture", ["mixtral", "qwen2_moe", "llava"])
def test_the_files_hold_what_save_pretrained_writes(architecture, kind, export, tmp_path):
    model = stored_differently(architecture)
    model.save_pretrained(tmp_path / "like")
    out = export(trained(model, tmp_path, kind), "--max-shard-size", "8KB")
    model.save_pretrained(tmp_path / "truth")
    assert stored_in(out).keys() != model.state_dict().keys()
    torch.testing.assert_close(stored_in(out), stored_in(tmp_path / "truth"), atol=0, rtol=0)
    assert torch.equal(logits(load(out, type(model))), logits(model))


@pytest.mark.parametrize("size", ["4KB", "1GB"])
def test_a_base_that_was_saved_as_it_is_in_memory_is_followed(size, export, tmp_path):
    model = stored_differently("mixtral")
    model.save_pretrained(tmp_path / "like", save_original_format=False, max_shard_size=size)
    assert stored_in(export(trained(model, tmp_path))).keys() == stored_in(tmp_path / "like").keys()


def test_converted_weights_are_read_one_layer_at_a_time():
    model = stored_differently("mixtral")
    reads = []

    def in_file(name, value):
        def read(start, stop):
            values = value.flatten()[start:stop].clone()
            reads.append((name, weakref.ref(values.untyped_storage())))
            return values

        return stored_form.FileTensor(tuple(value.shape), value.dtype, read)

    state = {name: in_file(name, value) for name, value in model.state_dict().items()}
    stored = stored_form.in_stored_form(model, state, ())
    assert not reads
    for value in stored.values():
        value.whole()
    assert len([name for name, _ in reads if ".experts." in name]) == 4
    assert not [name for name, storage in reads if ".layers.0." in name and storage() is not None]


def test_a_large_model_is_split_and_replaces_one_that_was_split_otherwise(export, tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "like")
    path = trained(model, tmp_path)
    for size in (2000, 5000):
        out = export(path, "--max-shard-size", f"{size}B", "--dtype", "bf16", "--force")
        index = json.loads((out / "model.safetensors.index.json").read_text())
        files = {file.name for file in out.glob("*.safetensors")}
        assert files == set(index["weight_map"].values())
        stored = stored_in(out)
        for file in files:
            assert sum(stored[name].nbytes for name in stored if index["weight_map"][name] == file) <= size
        assert index["metadata"]["total_size"] == 2 * model.num_parameters()
        torch.testing.assert_close(load(out).lm_head.weight, model.lm_head.weight.bfloat16(), atol=0, rtol=0)
    assert [file.name for file in export(path, "--force").glob("model*")] == ["model.safetensors"]
    assert "has no unit" in export(path, "--max-shard-size", "5", "--force")


def test_a_new_head_and_new_tokens_reach_the_configuration(export, tmp_path):
    llama().save_pretrained(tmp_path / "like")
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(tmp_path / "like", id2label=dict(enumerate("abc")), pad_token_id=0)
    model.resize_token_embeddings(24, mean_resizing=False)
    loaded = load(export(trained(model, tmp_path)), kind)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.config.id2label[2] == "c"


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**LORA),
    "dora, a saved head": lambda: peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["lm_head"]),
    "embeddings, biases": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"], bias="all"),
    "tokens": lambda: peft.LoraConfig(**LORA, trainable_token_indices=[2, 3]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompts": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ADAPTERS)
@pytest.mark.parametrize("source", ["trainable_only", "torch.save"])
def test_an_adapter_has_the_trained_weights_under_pefts_names(method, source, export, tmp_path):
    model = peft.get_peft_model(llama(attention_bias=True), ADAPTERS[method](), "mine")
    model.save_pretrained(tmp_path / "like")
    path = trained(model, tmp_path, trainable_only=True)
    if source == "torch.save":
        torch.save(model.state_dict(), path)
    out = export(path, like=tmp_path / "like" / "mine")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(attention_bias=True), out)), logits(model))
    assert peft.load_peft_weights(str(out)).keys() == peft.get_peft_model_state_dict(model, None, "mine").keys()


def test_an_adapter_like_its_base_opens_on_that_base(export, tmp_path):
    llama().save_pretrained(tmp_path / "like")
    with_tokenizer(tmp_path / "like")
    model = peft.get_peft_model(llama(), peft.LoraConfig(**LORA, task_type="CAUSAL_LM"))
    model.get_decoder().norm.requires_grad_()
    out = export(trained(model, tmp_path, "sharded"))
    assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(out)), logits(model))
    assert (out / "tokenizer.json").exists()
    assert not (out / "config.json").exists()


@both_savers
def test_frozen_weights_come_from_the_model_if_they_are_the_same(kind, export, tmp_path, capsys):
    llama(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "like")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "like", dtype=torch.float32)
    model.requires_grad_(False).model.layers[1].requires_grad_()
    path = trained(model, tmp_path, kind, trainable_only=True)
    assert torch.equal(logits(load(export(path))), logits(model))
    assert main(["export", str(path), str(tmp_path / "part")]) == 0
    assert "--like" in capsys.readouterr().out
    assert not (tmp_path / "part" / "config.json").exists()
    model.model.norm.weight.data[3] += 1
    model.save_pretrained(tmp_path / "like")
    assert "such as 'model.norm.weight'" in export(path, "--force")


def test_an_adapters_frozen_weights_come_from_the_one_given(export, tmp_path):
    def adapter(seed):
        base = llama()
        torch.manual_seed(seed)
        return peft.get_peft_model(base, peft.LoraConfig(**LORA))

    adapter(1).save_pretrained(tmp_path / "other")
    model = adapter(0)
    model.save_pretrained(tmp_path / "like")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    path = trained(model, tmp_path, trainable_only=True)
    assert "does not have the frozen" in export(path, like=tmp_path / "other")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), export(path))), logits(model))


def test_force_leaves_no_file_of_an_earlier_model(export, tmp_path):
    llama().save_pretrained(tmp_path / "like")
    peft.get_peft_model(llama(), peft.LoraConfig(**LORA)).save_pretrained(tmp_path / "out")
    model = llama()
    path = trained(model, tmp_path)
    assert "adapter_config.json exists already" in export(path)
    assert torch.equal(logits(load(export(path, "--force"))), logits(model))
    assert not list((tmp_path / "out").glob("adapter*"))


def lora_llama(**changes):
    return peft.get_peft_model(llama(), peft.LoraConfig(**LORA | changes))


# What the checkpoint holds, the model that is given to --like, and a part of the error.
MISFITS = {
    "wider": ("whole", lambda: llama(intermediate_size=48), "has shape (32, 16)"),
    "deeper": ("whole", lambda: llama(num_hidden_layers=3), "it lacks 'model.layers.2"),
    "flatter": ("whole", lambda: llama(num_hidden_layers=1), "has no 'model.layers.1"),
    "an adapter for a whole model": ("whole", lora_llama, "holds no PeftModel"),
    "another alpha": ("adapter", lambda: lora_llama(lora_alpha=64), "its lora_alpha is 64"),
    "more targets": ("adapter", lambda: lora_llama(target_modules=["q_proj", "k_proj", "v_proj"]), "no such weight"),
    "fewer targets": ("adapter", lambda: lora_llama(target_modules=["q_proj"]), "it lacks"),
    "another rank": ("bare adapter", lambda: lora_llama(r=4), "of shape (4, 16)"),
    "a base for a bare adapter": (
        "bare adapter",
        lambda: llama(intermediate_size=48),
        "without its adapter's configuration",
    ),
}


def assert_refused(error, problem, tmp_path):
    assert problem in str(error)
    assert error.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_model_that_does_not_fit_is_refused_and_nothing_is_written(misfit, export, tmp_path):
    held, build_like, problem = MISFITS[misfit]
    if held == "bare adapter":
        path = tmp_path / "bare.pt"
        torch.save(lora_llama().state_dict(), path)
    else:
        path = trained(llama() if held == "whole" else lora_llama(), tmp_path)
    build_like().save_pretrained(tmp_path / "like")
    assert_refused(export(path), problem, tmp_path)


def test_a_broken_configuration_is_refused(export, tmp_path):
    llama().save_pretrained(tmp_path / "like")
    (tmp_path / "like" / "config.json").write_text("[" * 100_000)
    assert_refused(export(trained(llama(), tmp_path)), "is no configuration", tmp_path)


def test_a_folder_without_a_configuration_is_refused(export, tmp_path):
    path = trained(llama(), tmp_path / "whole")
    assert_refused(export(path, like=tmp_path / "whole"), "has no config.json", tmp_path)


def test_a_name_that_the_hub_does_not_know_is_refused(export, tmp_path, monkeypatch):
    def unknown(*_, **__):
        raise OSError("Repository Not Found")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unknown)
    assert_refused(export(trained(llama(), tmp_path), like="nobody/nothing"), "the hub does not give it", tmp_path)


def test_a_single_file_is_refused_as_the_output(export, tmp_path):
    assert "writes a folder" in export(trained(llama(), tmp_path), output=tmp_path / "a.safetensors")


def test_the_model_that_is_given_to_like_is_not_overwritten(export, tmp_path):
    llama().save_pretrained(tmp_path / "out")
    assert "is the model given to --like" in export(trained(llama(), tmp_path), "--force", like=tmp_path / "out")


def test_a_name_on_the_hub_fetches_no_weights(export, tmp_path, monkeypatch):
    llama().config.save_pretrained(tmp_path / "cache")
    asked = []

    def download(name, allow_patterns):
        asked.append((name, json.dumps(allow_patterns)))
        return str(tmp_path / "cache")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = llama()
    path = trained(model, tmp_path)
    assert torch.equal(logits(load(export(path, like="someone/model"))), logits(model))
    assert [(name, "safetensors" in patterns) for name, patterns in asked] == [("someone/model", False)]
