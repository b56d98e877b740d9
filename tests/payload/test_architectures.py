"""Models whose layers or tensors are not where most models have them."""

from unittest.mock import patch

import pytest

from payload.runs import check_equals_stock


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


def test_a_model_without_known_layers_is_not_loaded_twice(job):
    with (
        patch("clusterq_ptq.weights.skeleton._list_as_long_as_the_depth", return_value=[]),
        patch("clusterq_ptq.weights.skeleton.Skeleton.put") as put,
    ):
        run = job("--no-eval", kind="gpt_neox").here()
    assert "not found" in run.report["calibration"]["loop_reason"]
    put.assert_not_called()
