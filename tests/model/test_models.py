"""Models that nobody here wrote train to the same weights as in one plain process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.ranks import rank
from tests.support.truth import Pair, assert_same_weights, batch, seeded, sgd

CAPPED = {"stage": 3, "param_persistence_threshold": 0, "chunk_size": 1500, "max_live_parameters": 8000}
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


def tokens(step, rank):
    return torch.randint(3, 50, (2, 7), generator=torch.Generator().manual_seed(1000 * step + rank))


def language_loss(model, step, rank):
    return model(input_ids=tokens(step, rank), labels=tokens(step, rank)).loss


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=32, n_embd=16, n_layer=3, n_head=2, **quiet))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES))


def lora(reentrant=None):
    from peft import LoraConfig, get_peft_model

    model = llama()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return BertForMaskedLM(BertConfig(**SIZES, max_position_embeddings=32, **quiet))


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    experts = {"num_local_experts": 4, "num_experts_per_tok": 1, "output_router_logits": True}
    return MixtralForCausalLM(MixtralConfig(**SIZES, num_key_value_heads=2, **experts))


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1], "layer_type": "basic"}
    return ResNetForImageClassification(ResNetConfig(**sizes))


def image_loss(model, step, rank):
    return model(batch(step, rank, 4, 3, 32, 32), labels=torch.tensor([0, 1, 1, 0])).loss


def transformer():
    return nn.Transformer(24, 2, 2, 2, 32, dropout=0, batch_first=True)


def transformer_loss(model, step, rank):
    return (model(batch(step, rank, 2, 5, 24), batch(step, rank, 2, 4, 24)) - 1).square().mean()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, 2, bidirectional=True)
        self.cell = nn.GRUCell(16, 20)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(20, 40))
        self.last = nn.utils.weight_norm(nn.Linear(40, 40))

    def forward(self, x):
        self.lstm.flatten_parameters()
        hidden = None
        for features in self.lstm(x)[0]:
            hidden = self.cell(features, hidden)
        return self.last(self.out(hidden))


def recurrent_loss(model, step, rank):
    return (model(batch(step, rank, 6, 2, 8)) - 1).square().mean()


MODELS = {
    "gpt2": (gpt2, language_loss),
    "lora": (lora, language_loss),
    "lora-checkpointed": (lambda: lora(reentrant=False), language_loss),
    "lora-reentrant": (lambda: lora(reentrant=True), language_loss),
    "t5": (t5, language_loss),
    "bert": (bert, language_loss),
    "mixtral": (mixtral, language_loss),
    "resnet": (resnet, image_loss),
    "transformer": (transformer, transformer_loss),
    "recurrent": (Recurrent, recurrent_loss),
}


@pytest.mark.parametrize("settings", [CAPPED, {"stage": 2}], ids=["stage 3", "stage 2"])
@pytest.mark.parametrize("name", MODELS)
@on_ranks(2, stages=())
def test_training_gives_the_plain_weights(name, settings):
    build, loss = MODELS[name]
    pair = Pair(build, sgd, **settings).train(3, loss).check(atol=1e-4)
    gathered = zero.memory_stats(pair.model)["gathered_parameters"]
    assert gathered["peak"] <= CAPPED["max_live_parameters"]
    assert gathered["current"] == 0
    if name != "resnet":  # whose running statistics are each rank's own
        with torch.inference_mode():
            torch.testing.assert_close(*pair.both(lambda model, _: loss(model.eval(), 7, rank())))
    pair.optimizer.destroy()
    assert_same_weights(pair.model, pair.plain, atol=1e-4)
    loss(pair.model, 0, 0).backward()


@pytest.mark.parametrize("name", [name for name in MODELS if "-" not in name])
@on_ranks(2)
def test_init_gives_the_weights_of_an_ordinary_build(name):
    build, loss = MODELS[name]
    plain = seeded(build)
    with zero.Init(**CAPPED):
        model = seeded(build, rank())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), atol=0, rtol=0)
    pair = Pair.of(plain, model, sgd)
    assert pair.optimizer.config == zero.ZeroConfig(**CAPPED)
    pair.train(2, loss).check(atol=1e-4)


@on_ranks(2)
def test_embeddings_can_be_resized_after_init():
    plain = seeded(gpt2)
    with zero.Init(**CAPPED):
        model = seeded(gpt2)
    seeded(lambda: plain.resize_token_embeddings(60, mean_resizing=False))
    seeded(lambda: model.resize_token_embeddings(60, mean_resizing=False))
    Pair.of(plain, model, sgd).train(2, language_loss).check(atol=1e-4)


@pytest.mark.parametrize("build", [gpt2, t5, mixtral])
@on_ranks(2)
def test_from_pretrained_generate_and_save_pretrained_give_the_plain_results(tmp_path, build):
    plain = seeded(build).eval()
    if rank() == 0:
        plain.save_pretrained(tmp_path / "before")
    dist.barrier()
    with zero.Init(**CAPPED):
        model = type(plain).from_pretrained(tmp_path / "before")
    assert_same_weights(model, plain, atol=0)
    assert len(list(model.parameters())) == len(list(plain.parameters()))

    def generate(model):
        length = 3 + 4 * rank()
        return model.generate(tokens(0, rank()), min_new_tokens=length, max_new_tokens=length, pad_token_id=0)

    with zero.join(model):
        assert torch.equal(generate(model), generate(plain))
    with zero.gathered(model):
        assert torch.equal(generate(model), generate(plain))
        if rank() == 0:
            model.save_pretrained(tmp_path / "after")
    assert_same_weights(type(plain).from_pretrained(tmp_path / "after"), plain, atol=0)
