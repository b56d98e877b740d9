"""An algorithm that is only a file and a row runs across ranks and resumes."""

import copy
from unittest.mock import patch

import pytest
import torch

from clusterq.base.errors import BadInput
from clusterq.plan.recipes import find_recipe
from payload.reader import differing_tensors, load_tensors
from payload.runs import Run, run_on_ranks

METHODS = ("summed", "summed_original")


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    """Finished runs by their method and case. Those on two ranks share one launch."""
    from payload.summed_algorithm import RECIPE, registered

    folder = tmp_path_factory.mktemp("seam")

    def new(method, name, *flags, rig="summed_algorithm", **fields):
        recipe = folder / f"{method}.yaml"
        recipe.write_text(RECIPE.replace("METHOD", method))
        flags = (f"--recipe={recipe}", "--no-eval", "--no-verify", *flags)
        return Run(models("llama"), folder / f"{method}-{name}", flags, rig=rig, **fields)

    alone, on_two = {}, {}
    with registered():
        for method in METHODS:
            alone[method, "alone"] = new(method, "alone").here()
            on_two[method, "two"] = new(method, "two")
            on_two[method, "low_memory"] = new(method, "low-memory", rig="summed_algorithm_short_of_memory")
            on_two[method, "stopped"] = new(method, "resumed", stop_at=1)
            on_two[method, "resumed"] = new(method, "resumed")
        alone["summed", "one_batch_alone"] = new("summed", "one-batch-alone", "--calib-size=1").here()
        on_two["summed", "one_batch"] = new("summed", "one-batch", "--calib-size=1")
        on_two["summed", "stopped_for_one"] = new("summed", "resumed-alone", stop_at=2)
        on_two["gptq", "ordinary"] = new("gptq", "ordinary", "--loop=ordinary")
        run_on_ranks(2, list(on_two.values()), folder)
        alone["summed", "resumed_alone"] = new("summed", "resumed-alone").here()
    return alone | on_two


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", ["two", "low_memory", "resumed"])
def test_two_ranks_give_the_bytes_of_one(runs, method, case):
    run = runs[method, case]
    assert run.report["world_size"] == 2
    assert run.report["calibration"]["resumed_layers"] == (1 if case == "resumed" else 0)
    assert differing_tensors(run.export, runs[method, "alone"].export) == []


def test_one_rank_goes_on_from_two(runs):
    run = runs["summed", "resumed_alone"]
    assert (run.report["world_size"], run.report["calibration"]["resumed_layers"]) == (1, 2)
    assert differing_tensors(run.export, runs["summed", "alone"].export) == []


def test_a_rank_without_a_batch_adds_nothing_to_a_sum(runs):
    assert (
        differing_tensors(runs["summed", "one_batch"].export, runs["summed", "one_batch_alone"].export) == []
    )


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_each_pass_sees_what_it_would_in_the_whole_model(runs, method, tmp_path):
    """The reference runs the whole model for every pass over every layer, with no pipeline."""
    import modelopt.torch.quantization as mtq
    from transformers import AutoModelForCausalLM

    from clusterq_ptq import outcome
    from clusterq_ptq.quantizers.insertion import named_quantizers
    from payload.summed_algorithm import Summed, registered

    with registered(), patch.object(outcome, "quantize", wraps=outcome.quantize) as quantize:
        run = runs[method, "alone"].again(export=tmp_path / "out").here()
    job = quantize.call_args.args[0]
    model = AutoModelForCausalLM.from_pretrained(run.model, dtype="auto").eval()
    mtq.quantize(model, job.recipe.config | {"algorithm": None})
    for quantizer in named_quantizers(model).values():
        quantizer.disable_quant()

    exported = load_tensors(run.export)
    for index in range(len(model.model.layers)):
        # In a copy, the layers before this one are still the original ones.
        current = model if method == "summed" else copy.deepcopy(model)
        prefix = f"model.layers.{index}."
        algorithm = Summed(current.model.layers[index], prefix, job.recipe, job.ranks)
        for pass_number in range(2):
            with algorithm.observe(pass_number):
                for rows in job.samples.batches:
                    current(input_ids=torch.tensor(rows), use_cache=False)
            algorithm.reduce(pass_number)
        algorithm.finish()
        for name in ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"):
            linear = algorithm.module.get_submodule(name)
            assert exported[f"{prefix}{name}.input_scale"] == linear.input_quantizer.amax.float() / 448
            assert torch.equal(exported[f"{prefix}{name}.weight"].float().any(0), linear.weight.any(0))


def test_quantized_inputs_change_every_layer_but_the_first(runs):
    differing = differing_tensors(runs["summed", "alone"].export, runs["summed_original", "alone"].export)
    assert {name.split(".")[2] for name in differing} == {"1", "2"}


def test_the_login_node_learns_from_the_row_that_it_shards(tmp_path):
    from payload.summed_algorithm import RECIPE, registered

    def shards(algorithm):
        (tmp_path / "recipe.yaml").write_text(RECIPE.replace("METHOD", algorithm))
        return find_recipe(str(tmp_path / "recipe.yaml")).shards

    with pytest.raises(BadInput, match="unknown algorithm 'summed'"):
        shards("summed")
    with registered():
        assert shards("summed")
        assert shards("{method: summed, layerwise: {enable: true}}")
        assert not shards("{method: summed_original, layerwise: {enable: true}}")


def test_modelopts_own_loop_is_not_given_a_method_that_it_lacks(runs, refused, tmp_path):
    from payload.summed_algorithm import registered

    run = runs["summed", "alone"].again("--loop=ordinary", export=tmp_path / "out")
    with registered():
        assert "ModelOpt has no method summed" in refused(run)


def test_modelopts_own_loop_does_not_shard_a_method_because_ours_does(runs):
    run = runs["gptq", "ordinary"]
    assert run.status == 2
    assert "cannot shard the method gptq" in run.events()[-1]["message"]
