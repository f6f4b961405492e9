import dataclasses

import pytest
import torch

import ignite_zero as zero


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stage": 0}, "stage=0.*1, 2, 3"),
        ({"stage": True}, "stage=True"),
        ({"stage": "3"}, "stage='3'"),
        ({"precision": torch.bfloat16}, "precision=.*'bf16'"),
        ({"loss_scale": 128}, "loss_scale.*precision='fp16'"),
        ({"precision": "fp16", "loss_scale": 0}, "loss_scale=0.*'dynamic'"),
        ({"max_grad_norm": float("nan")}, "max_grad_norm=nan"),
        ({"chunk_size": 1.5}, "chunk_size=1.5.*whole number"),
        ({"param_persistence_threshold": -1}, "param_persistence_threshold=-1"),
        ({"model_persistence_threshold": None}, "model_persistence_threshold=None"),
        ({"offload_optimizer": "nvme"}, "offload_optimizer='nvme'.*'disk'"),
        ({"offload_optimizer": "disk"}, "offload_dir"),
        ({"offload_params": "cpu"}, "offload_params.*stage=3"),
        ({"device_memory": "lots"}, "device_memory='lots'.*20GiB"),
        ({"host_memory": "1,5GB"}, "host_memory"),
        ({"lockstep": "no"}, "lockstep='no'"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"process_group": [0, 1]}, "process_group"),
        ({"timeout": 0}, "timeout=0"),
    ],
)
def test_a_bad_setting_is_named_with_its_cure(settings, message):
    with pytest.raises(ValueError, match=message):
        zero.ZeroConfig(**settings)


@pytest.mark.parametrize(
    ("text", "size"),
    [("20GiB", 20 << 30), (" 1.5 gb ", 1_500_000_000), ("512Mi", 512 << 20), ("1e9", 10**9), (2e3, 2000)],
)
def test_a_size_may_be_spelt_in_many_ways(text, size):
    assert zero.ZeroConfig(device_memory=text).device_memory == size


def model_and_optimizer():
    model = torch.nn.Linear(2, 2)
    return model, torch.optim.SGD(model.parameters())


def test_settings_override_a_config():
    config = zero.ZeroConfig(stage=1, chunk_size=1e3)
    optimizer = zero.ZeroOptimizer(*model_and_optimizer(), config, stage=3)
    assert optimizer.config == zero.ZeroConfig(stage=3, chunk_size=1000)


def test_a_config_is_frozen():
    config = zero.ZeroConfig(stage=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.stage = 2


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'chunk_size'"):
        zero.ZeroOptimizer(*model_and_optimizer(), chunksize=10)


def test_a_dict_for_a_config_points_to_from_deepspeed():
    with pytest.raises(TypeError, match="from_deepspeed"):
        zero.ZeroOptimizer(*model_and_optimizer(), {"stage": 3})


def test_shard_needs_stage_3():
    with pytest.raises(ValueError, match="Set stage=3"):
        zero.shard(torch.nn.Linear(2, 2), zero.ZeroConfig(stage=1))
