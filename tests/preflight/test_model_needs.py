"""What real sizes of models are told about GPUs, the host's memory and time."""

import pytest

from clusterq.base.units import GIB, parse_duration, parse_memory_mib
from clusterq.plan.merge import nest
from clusterq.services.planning import Planner
from clusterq.workloads.quantize.memory import ModelNeeds
from clusterq_ptq.spec.methods import METHOD_FLAGS
from clusterq_ptq.spec.model_sizes import measure_model
from support.large_models import MODELS
from support.plans import cluster, headers_only_model, node

H100 = int(79.6 * GIB)
HOUR = 3600


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    headers_only_model(tmp_path / "model")


def planned(model, settings=(), site=None):
    """Return the model's needs, and a plan that has the defaults which they call for."""
    site = site or cluster(*(node(f"n{index}", memory_mib=2_000_000) for index in range(8)))
    values = {"quantize.model": "model", "quantize.dataset": "builtin", "quantize.recipe": "nvfp4"}
    planner = Planner(cluster=site)
    needs = ModelNeeds("model", MODELS[model]).at_site(site, {})
    return needs, planner.draft(nest(values | dict(settings)), needs).plan


@pytest.mark.parametrize("method", sorted(METHOD_FLAGS))
@pytest.mark.parametrize(("model", "gpus"), [("70B", 1), ("120B", 1), ("120B", 2), ("1T", 8)])
def test_a_model_far_larger_than_its_gpus_is_streamed(model, gpus, method):
    settings = {"resources.gpus_per_node": gpus, "quantize.method": method, "quantize.recipe": "w4a16"}
    needs, plan = planned(model, settings)
    assert list(needs.check_fit(plan)) == []
    assert needs.estimate(plan).weights == 0
    assert needs.estimate(plan).total < H100


@pytest.mark.parametrize("method", ["gptq", "best"])
def test_layers_that_share_state_are_streamed_by_the_methods_that_modelopt_lacks(method):
    settings = {"resources.gpus_per_node": 1, "quantize.method": method, "quantize.recipe": "w4a16"}
    needs, plan = planned("shared", settings)
    assert list(needs.check_fit(plan)) == []


def test_the_search_of_a_70b_model_fits_a_24_gib_gpu():
    settings = {"resources.gpus_per_node": 1, "quantize.recipe": "auto"}
    needs, plan = planned("70B", settings, cluster(node("n1", "gpu:l4:4", memory_mib=10**6)))
    assert list(needs.check_fit(plan)) == []


def test_a_model_that_fits_is_sharded():
    needs, plan = planned("70B", {"resources.gpus_per_node": 8})
    assert needs.estimate(plan).weights == pytest.approx(MODELS["70B"].size / 8, rel=0.05)


def test_one_gpu_is_offered_and_so_are_the_fewest_that_hold_the_model():
    def counts(model):
        needs, plan = planned(model)
        return needs.gpu_counts(plan, H100)

    assert counts("8B") == [1]
    assert counts("70B") == [1, 3]
    assert counts("1T")[0] == 1 < 8 < counts("1T")[1]
    assert counts("shared") == [3]


def test_a_layer_larger_than_the_gpu_is_refused_whatever_their_number():
    needs, plan = planned(
        "1T", {"resources.gpus_per_node": 4}, cluster(node("n1", "gpu:l4:4", memory_mib=10**6))
    )
    (finding,) = needs.check_fit(plan)
    assert (finding.rule, finding.severity) == ("gpu-memory", "error")
    assert "More GPUs would not help" in finding.fix
    assert needs.gpu_counts(plan, 22 * GIB) == []


def test_a_model_that_must_be_held_whole_is_told_the_fewest_nodes():
    site = cluster(*(node(f"n{index}", "gpu:l4:4") for index in range(8)))

    def check(nodes, gpus):
        needs, plan = planned("shared", {"resources.nodes": nodes, "resources.gpus_per_node": gpus}, site)
        return list(needs.check_fit(plan))

    (finding,) = check(1, 4)
    assert (finding.rule, finding.severity) == ("gpu-memory", "error")
    words = finding.fix.rstrip(".").split()
    nodes, gpus = int(words[words.index("-N") + 1]), int(words[-1])
    assert check(nodes, gpus) == []
    assert check(nodes - 1, 4) != []


def test_the_host_memory_is_raised_above_the_gpus_share_but_never_above_what_was_asked():
    site = cluster(node(memory_mib=256_000))
    assert planned("8B", site=site)[1].resources.mem == "32000M"
    needs, plan = planned("1T", site=site)
    assert 64 * 1024 < parse_memory_mib(plan.resources.mem) < 128 * 1024
    assert "host-memory" not in [finding.rule for finding in needs.check_fit(plan)]

    needs, plan = planned("1T", {"resources.mem": "32G"}, site)
    assert plan.resources.mem == "32G"
    assert "host-memory" in [finding.rule for finding in needs.check_fit(plan)]


def test_a_slow_method_on_a_large_model_gets_more_time_within_the_partitions_limit():
    def seconds(model, settings=(), site=None):
        slow = {"quantize.recipe": "w4a16", "quantize.method": "mse", "quantize.calib_size": 3072}
        return parse_duration(planned(model, slow | dict(settings), site)[1].resources.time)

    assert seconds("8B") == seconds("70B", {"resources.gpus_per_node": 8}) == 4 * HOUR
    assert seconds("70B") > 6 * HOUR
    assert seconds("70B", site=cluster(max_seconds=5 * HOUR)) == 5 * HOUR
    assert seconds("70B", {"resources.time": "1:00:00"}) == HOUR


def test_towers_count_as_outside_the_layers_and_unloaded_heads_not_at_all():
    shapes = {f"model.language_model.layers.{index}.mlp.up_proj.weight": (64, 32) for index in range(3)}
    shapes |= {"model.visual.blocks.0.mlp.weight": (8, 8), "mtp.layers.0.mlp.weight": (512, 512)}
    sizes = measure_model({"text_config": {"num_hidden_layers": 2}}, shapes)
    assert (len(sizes.layers), sizes.outside_elements) == (2, 64)
