"""Programs as a DDP user writes them end with DDP's weights at stage 3, with every weight sharded."""

import contextlib
import io
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ignite_zero as zero

EXAMPLES = Path(__file__).parents[1] / "examples"
RECIPES = sorted(path.stem for path in (EXAMPLES / "recipes").glob("*.py"))
NEEDS = {"sliding_window": "monai", "on_policy": "transformers"}
# A comment that gives a line's form under DDP, and the line.
CHANGED_LINE = re.compile(r"# Under DDP: (.*)\n.*zero\..*")
# By default these small models would stay whole on every rank, and hide a rank that fails to serve its shards.
ALL_SHARDED = {"param_persistence_threshold": 0, "chunk_size": 1024}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.long])])
def group(request, ranks):
    if request.param == "cpu":
        return ranks(2)
    return ranks(min(2, torch.cuda.device_count()), "nccl")


def assert_all_sharded(model):
    assert [name for name, parameter in model.named_parameters() if type(parameter) is nn.Parameter] == []


def with_all_sharded(wrap):
    def wrapper(model, *args, **settings):
        wrapped = wrap(model, *args, **settings, **ALL_SHARDED)
        assert_all_sharded(model)
        return wrapped

    return wrapper


def run_recipe(name, sharded, output):
    """Run a recipe on this rank, and return what it has printed."""
    source = (EXAMPLES / "recipes" / f"{name}.py").read_text()
    if not sharded:
        source = CHANGED_LINE.sub(r"\1", source)
        assert "zero." not in source
    program = {"__name__": name}
    exec(compile(source, name, "exec"), program)
    program["zero"] = SimpleNamespace(
        ZeroOptimizer=with_all_sharded(zero.ZeroOptimizer), shard=with_all_sharded(zero.shard)
    )
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), torch.backends.cudnn.flags(enabled=False):  # cuDNN does not repeat.
        program["training"](torch.distributed.get_rank(), output)
    return printed.getvalue()


def saved_in(folder):
    files = {path.name: torch.load(path, map_location="cpu", weights_only=True) for path in folder.glob("*.pt")}
    assert files
    return files


def figures_in(text):
    figures = [float(figure) for figure in re.findall(r"\d+\.\d+", text)]
    assert figures
    return figures


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_ends_with_the_weights_and_scores_of_ddp(name, group, tmp_path):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    expected = group.run(run_recipe, name, False, tmp_path / "ddp")[0]
    found = group.run(run_recipe, name, True, tmp_path / "sharded")[0]
    torch.testing.assert_close(saved_in(tmp_path / "sharded"), saved_in(tmp_path / "ddp"), atol=1e-4, rtol=0)
    assert figures_in(found) == pytest.approx(figures_in(expected), abs=0.002)


def run_bundle(sharded, output):
    """Run the bundle on this rank as `monai.bundle run` does, and return its best score."""
    from monai import bundle, utils

    files = ["train.json", "multi_gpu_train.json"]
    overrides = {"output_dir": str(output)}
    if sharded:
        files.append("zero_stage3.json")
        overrides |= {f"zero_optimizer#{name}": value for name, value in ALL_SHARDED.items()}
    paths = [str(EXAMPLES / "bundle" / "configs" / name) for name in files]
    workflow = bundle.create_workflow(config_file=paths, workflow_type="train", **overrides)
    workflow.run()  # The ranks keep their process group, so `finalize` is left out.
    utils.set_determinism(None)
    torch.distributed.barrier()
    if sharded:
        assert_all_sharded(workflow.trainer.network)
    return workflow.evaluator.state.best_metric


def test_a_monai_bundle_with_one_more_file_ends_with_the_weights_of_ddp(group, tmp_path):
    pytest.importorskip("monai")
    expected = group.run(run_bundle, False, tmp_path / "ddp")
    found = group.run(run_bundle, True, tmp_path / "sharded")
    torch.testing.assert_close(saved_in(tmp_path / "sharded"), saved_in(tmp_path / "ddp"), atol=1e-4, rtol=0)
    assert found == pytest.approx(expected, abs=0.002)
