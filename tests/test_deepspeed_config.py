import copy
import dataclasses
import json
import pickle
import warnings

import pytest

from ignite_zero import ZeroConfig
from ignite_zero._sizes import SoftCap

# The shape of the files that Hugging Face's Trainer is given.
WITH_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu"},
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "steps_per_print": 2000,
}
TEXT = """{
  "bf16": {"enabled": true},
  "gradient_clipping": 0.5,
  "zero_optimization": {
    "stage": 3,
    "stage3_max_live_parameters": 1e9,
    "offload_param": {"device": "nvme", "nvme_path": "//fast/#1/données,}"}
  }
}
"""
FROM_TEXT = ZeroConfig(
    stage=3,
    precision="bf16",
    max_grad_norm=0.5,
    max_live_parameters=10**9,
    offload_params="disk",
    offload_dir="//fast/#1/données,}",
)


def read(source):
    """The configuration, and the text of the warning; there is never more than one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = ZeroConfig.from_deepspeed(source)
    assert [warning.filename for warning in caught] in ([], [__file__])
    return config, "".join(str(warning.message) for warning in caught)


def staged(stage=3, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "ds_config.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_every_key_is_mapped_or_listed(saved):
    given = copy.deepcopy(WITH_AUTO)
    config, warning = read(given)
    assert config == ZeroConfig(stage=3, offload_optimizer="cpu", offload_params="cpu", max_live_parameters=10**9)
    assert given == WITH_AUTO
    assert read(str(saved(json.dumps(given))))[0] == config
    listed = "fp16.enabled fp16.loss_scale_window fp16.hysteresis bf16.enabled pin_memory reduce_bucket_size"
    listed += " stage3_param_persistence_threshold stage3_gather_16bit gradient_clipping steps_per_print"
    for part in [*listed.split(), "optimizer is not used", "accumulation_steps to ZeroUpdate", "pass precision="]:
        assert part in warning
    assert "max_live" not in warning
    assert ".device" not in warning


@pytest.mark.parametrize(
    "source, settings",
    [
        ({"zero_optimization": True}, {"stage": 1}),
        (staged("2"), {"stage": 2}),
        (staged(2, cpu_offload=True), {"stage": 2, "offload_optimizer": "cpu"}),
        (staged(cpu_offload=False, offload_param=None, offload_optimizer={"device": "none"}), {}),
        (staged(cpu_offload_params=True), {"offload_params": "cpu"}),
        (staged(cpu_offload_param="true", offload_param={"device": "CPU"}), {"offload_params": "cpu"}),
        (staged(stage3_max_live_parameters="1e9"), {"max_live_parameters": 10**9}),
        (staged(max_live_parameters=2.5e6), {"max_live_parameters": 2_500_000}),
        (staged(stage3_param_persistence_threshold=0), {"param_persistence_threshold": 0}),
        (staged(model_persistence_threshold=2**63 - 1), {"model_persistence_threshold": 2**63 - 1}),
        (staged(mics_shard_size=8), {"shard_size": 8}),
        (staged(mics_shard_size=-1), {}),
        (staged() | {"gradient_clipping": 0.0}, {}),
        (staged() | {"gradient_clipping": "1.5"}, {"max_grad_norm": 1.5}),
        (staged() | {"bfloat16": {"enabled": True}, "fp16": {"enabled": "false"}}, {"precision": "bf16"}),
        (staged() | {"fp16": {"enabled": True, "loss_scale": 0}}, {"precision": "fp16"}),
        (staged() | {"fp16": {"enabled": 1, "loss_scale": 128}}, {"precision": "fp16", "loss_scale": 128}),
        (staged() | {"activation_checkpointing": {"cpu_checkpointing": True}}, {"offload_activations": True}),
    ],
)
def test_what_has_a_meaning_maps_without_a_warning(source, settings):
    assert read({"gradient_clipping": 0} | source) == (ZeroConfig(**{"stage": 3} | settings), "")


@pytest.mark.parametrize("clipping", [{}, {"gradient_clipping": None}, {"gradient_clipping": "auto"}])
def test_lost_clipping_is_always_said(clipping):
    config, warning = read(staged(2) | clipping)
    assert config.max_grad_norm is None
    assert "nothing is clipped" in warning


@pytest.mark.parametrize("key", ["stage3_max_live_parameters", "max_live_parameters"])
def test_live_parameters_are_a_soft_cap(key):
    config, _ = read(staged(**{key: 1e9}))
    for version in (config, pickle.loads(pickle.dumps(config)), dataclasses.replace(config, precision="bf16")):
        assert isinstance(version.max_live_parameters, SoftCap)
        assert version.max_live_parameters == 10**9
    assert type(dataclasses.replace(config, max_live_parameters=1e9).max_live_parameters) is int


def nvme(folder):
    return {"device": "nvme", "nvme_path": folder}


@pytest.mark.parametrize(
    "source, settings, note",
    [
        ({"train_batch_size": 8}, {"stage": 1}, "stage 1 is used"),
        (staged("auto"), {"stage": 2}, "zero_optimization.stage"),
        (staged(2, offload_param={"device": "cpu"}), {"stage": 2}, "stage 3 only"),
        (staged(stage3_max_live_parameters=0), {}, "stage3_max_live_parameters is 0"),
        (staged(offload_params={"device": "cpu"}), {}, "did you mean 'offload_param'"),
        (staged(offload_optimizer={"device": "cpu", "ratio": 0.3}), {"offload_optimizer": "cpu"}, "ratio is not used"),
        (staged(offload_optimizer={"nvme_path": "/a"}), {}, "offload_optimizer.nvme_path"),
        (staged(overlap_comm=True), {}, "nothing is clipped"),
        (staged() | {"fp16": {"loss_scale": 128}}, {}, "fp16.loss_scale is not used"),
        (staged() | {"fp16.enabled": True}, {}, "no meaning here: fp16.enabled"),
        (staged() | {"torch_autocast": {"enabled": True}}, {}, "torch.autocast"),
        (
            staged(offload_optimizer=nvme("/a"), offload_param=nvme("/b")),
            {"offload_optimizer": "disk", "offload_params": "disk", "offload_dir": "/a"},
            "offload_param.nvme_path is not used",
        ),
    ],
)
def test_a_difference_is_said(source, settings, note):
    config, warning = read(source)
    assert config == ZeroConfig(**{"stage": 3} | settings)
    assert note in warning


@pytest.mark.parametrize(
    "source, key",
    [
        *[(staged(stage), "zero_optimization.stage") for stage in (0, 4, 2.5, True, "two", [3])],
        *[(staged(stage3_max_live_parameters=bad), "max_live") for bad in (-1, 1.5, "1,000", "nan", 10**400, {})],
        ({"zero_optimization": False}, "zero_optimization"),
        ({"zero_optimization": 2}, "zero_optimization is 2"),
        ({"name": "a package", "version": 1}, "none of DeepSpeed's keys"),
        (staged(offload_optimizer="cpu"), "offload_optimizer is 'cpu'"),
        (staged(offload_optimizer={"device": "gpu"}), "offload_optimizer.device"),
        (staged(offload_param={"device": "nvme"}), "offload_param.nvme_path"),
        (staged(cpu_offload=False, offload_optimizer={"device": "cpu"}), "cpu_offload"),
        (staged(max_live_parameters=1, stage3_max_live_parameters=2), "different values"),
        (staged() | {"fp16": True}, "fp16 is True"),
        (staged() | {"fp16": {"enabled": "maybe"}}, "fp16.enabled"),
        (staged() | {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        (staged() | {"gradient_clipping": -1}, "gradient_clipping"),
    ],
)
def test_a_refusal_names_the_key(source, key):
    with pytest.raises(ValueError, match=key):
        read(source)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", ' // a "remark"\r\n'),
        TEXT.replace("\n", " # a remark\r"),
        TEXT.replace('"stage": 3', '/* "stage": 2,\n */ "stage": 3'),
        TEXT.replace("}\n  }\n", "}, // last\n  },\n"),
    ],
    ids=["plain", "UTF-8 with a mark", "UTF-16", "// comments", "# comments", "/* comments */", "trailing commas"],
)
def test_files_are_read_as_people_save_them(saved, content):
    assert read(saved(content)) == (FROM_TEXT, "")


@pytest.mark.parametrize(
    "content, problem",
    [
        (TEXT.replace("0.5,", "0.5"), "line 4"),
        ("/* two\nlines */" + TEXT.replace("true", "True"), "line 3, column 23"),
        (TEXT.encode("latin-1"), "line 7: this is not UTF-8"),
        (TEXT.replace('"stage": 3', '"stage": 3, "stage": 2'), "'stage' appears 2 times"),
        ("", "line 1"),
        ("[1]", "holds a list"),
        pytest.param("[" * 100_000, "cannot be read", id="deep"),
        pytest.param('"\\' * 400_000, "line 1", id="quotes"),
        pytest.param(TEXT + " " * 2**20, "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_name(saved, content, problem):
    with pytest.raises(ValueError, match=f"ds_config.json.*{problem}"):
        read(saved(content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.json"):
        read(tmp_path / "absent.json")


def test_a_source_that_is_no_path_or_dict_is_refused():
    with pytest.raises(TypeError, match="path"):
        read(3)


# The shape of the section that `accelerate config` writes.
ACCELERATE = {
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.5,
    "offload_optimizer_device": "nvme",
    "offload_optimizer_nvme_path": "/fast",
    "offload_param_device": "cpu",
    "zero3_init_flag": True,
    "zero_stage": 3,
}
FROM_ACCELERATE = ZeroConfig(
    stage=3, max_grad_norm=0.5, offload_optimizer="disk", offload_params="cpu", offload_dir="/fast"
)


def test_accelerates_section_is_read():
    config, warning = read(ACCELERATE)
    assert config == FROM_ACCELERATE
    assert "accumulation_steps to ZeroUpdate" in warning
    assert "zero.Init" in warning
    assert "mixed_precision" in warning


@pytest.mark.parametrize(("mixed", "precision"), [("bf16", "bf16"), ("no", None), (False, None)])
def test_accelerates_whole_file_also_gives_the_precision(mixed, precision):
    config, warning = read({"deepspeed_config": ACCELERATE, "mixed_precision": mixed, "num_processes": 8})
    assert config == dataclasses.replace(FROM_ACCELERATE, precision=precision)
    assert "accumulation_steps to ZeroUpdate" in warning
    assert "no meaning here: num_processes" in warning


def test_accelerates_default_stage_is_2():
    assert read({"zero3_init_flag": False})[0].stage == 2


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ({"deepspeed_config": {"deepspeed_config_file": "ds.json"}}, "names 'ds.json'. Give that file"),
        ({"distributed_type": "FSDP", "deepspeed_config": {}}, "accelerate's, deepspeed_config is absent or empty"),
        ({"deepspeed_config": ACCELERATE, "mixed_precision": "fp8"}, "mixed_precision is 'fp8'"),
        ({"zero_stage": 0}, "zero_stage is 0"),
        ({"zero_stage": 3, "offload_param_device": "nvme"}, "offload_param_nvme_path must name a folder"),
    ],
)
def test_what_cannot_be_read_of_accelerates_is_refused_by_name(source, problem):
    with pytest.raises(ValueError, match=problem):
        read(source)


def test_accelerates_yaml_is_named(saved):
    with pytest.raises(ValueError, match="YAML file of accelerate.*yaml.safe_load"):
        read(saved("compute_environment: LOCAL_MACHINE\ndeepspeed_config:\n  zero_stage: 3\n"))
