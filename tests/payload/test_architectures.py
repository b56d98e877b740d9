"""Models whose layers or tensors are not where most models have them."""

from unittest.mock import patch

import pytest

from payload.reader import differing_tensors
from payload.runs import check_equals_stock, run_on_ranks


def test_llama_4_runs_layer_by_layer(job):
    run = job(kind="llama4").here()
    assert (run.report["calibration"]["loop"], run.report["status"]) == ("layer-major", "published")
    check_equals_stock(run)


@pytest.mark.parametrize("loop", ["auto", "ordinary"])
def test_layers_that_only_an_image_reaches_stay_unquantized(job, loop):
    run = job(f"--loop={loop}", kind="mllama").here()
    assert run.report["status"] == "published"
    assert run.report["calibration"]["loop"] == {"auto": "layer-major"}.get(loop, loop)
    assert "stay unquantized: 2, such as model.language_model.layers.1" in run.report["warnings"][0]
    check_equals_stock(run.again("--skip-layers=language_model.layers.[13]"))


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "granite"])
def test_experts_that_the_source_transposes_or_names_otherwise(job, kind):
    run = job(kind=kind).here()
    report = run.report
    assert (report["calibration"]["loop"], report["status"]) == ("layer-major", "published")
    assert report["verification"]["worst_tensors"][0]["relative_error"] < 0.12
    assert report["perplexity"]["after"] == pytest.approx(report["perplexity"]["before"], rel=0.02)
    check_equals_stock(run)


def test_a_model_without_known_layers_never_goes_whole_to_one_gpu(job):
    with (
        patch("clusterq_ptq.weights.skeleton._list_as_long_as_the_depth", return_value=[]),
        patch("clusterq_ptq.weights.skeleton.Skeleton.put") as put,
        patch("clusterq_ptq.runtime.ranks.Ranks.spare_memory", return_value=0),
    ):
        run = job(kind="gpt_neox").here()
    assert "not found" in run.report["calibration"]["loop_reason"]
    assert (run.report["status"], run.report["perplexity"]) == ("published", None)
    put.assert_not_called()


@pytest.mark.slow
def test_two_ranks_equal_one_on_all_of_them(job, tmp_path):
    kinds, recipes = ("llama4", "mllama", "qwen3_vl_moe", "granite"), ("nvfp4", "fp8", "none")
    runs = [
        job(f"--recipe={recipe}", kind=kind, name=f"{kind}-{recipe}") for kind in kinds for recipe in recipes
    ]
    run_on_ranks(2, runs, tmp_path)
    for run in runs:
        alone = run.again(export=run.export.with_suffix(".alone")).here()
        assert (run.status, run.report["calibration"]["loop"]) == (0, "layer-major"), run.export.name
        assert differing_tensors(run.export, alone.export) == []
        assert run.report["perplexity"] == alone.report["perplexity"]
