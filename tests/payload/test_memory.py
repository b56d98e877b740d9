"""What stays on the device. Here the CPU stands in for it, and the live tensors are counted."""

import gc
from itertools import accumulate
from unittest.mock import Mock, patch

import pytest
import torch


def live_bytes():
    storages = (
        thing.untyped_storage()
        for thing in gc.get_objects()
        if type(thing) in (torch.Tensor, torch.nn.Parameter) and not thing.is_meta
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture
def measured_at(monkeypatch):
    """`measured_at(owner, name)` is a list that gets the live bytes at each call. Nothing is collected by chance."""
    import clusterq_ptq.stages  # noqa: F401 - so that what the imports make is frozen too

    def watch(owner, name):
        sizes, real = [], getattr(owner, name)

        def measured(*args):
            sizes.append(live_bytes())
            return real(*args)

        monkeypatch.setattr(owner, name, measured)
        return sizes

    gc.disable()
    with patch.object(gc, "enable"):
        yield watch
    gc.enable()


def test_the_model_that_was_tried_is_gone_before_the_ordinary_loop_loads(job, measured_at):
    from clusterq_ptq.pipelines import whole_model

    sizes = measured_at(whole_model, "_load_whole")
    assert job("--no-eval", "--no-verify", kind="shared_kv").here().status == 0
    embeddings = 320 * 128 * 2
    assert sizes[0] < embeddings


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", "general/ptq/nvfp4_mlp_only_mse-kv_fp8_cast"),
        ("moe", "general/ptq/nvfp4_experts_only_mse-kv_fp8_cast"),
    ],
)
def test_a_finished_layer_leaves_nothing_behind(job, measured_at, kind, recipe):
    from clusterq_ptq.algorithms.maximum import Maximum

    sizes = measured_at(Maximum, "observe")
    assert job(f"--recipe={recipe}", "--no-eval", "--no-verify", kind=kind).here().status == 0
    assert sizes[2] - sizes[1] < 200  # a scalar here and there; a layer has 300,000 bytes or more


def test_what_torch_has_cached_counts_as_room_for_the_whole_model(monkeypatch):
    """The stand-in for CUDA has no cache, so the driver's answers are given here."""
    from clusterq_ptq.pipelines import whole_model

    free = {0: 100, 1: 1000}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu], 1000))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: free.update({0: 1000}))
    with patch.object(whole_model, "load_pretrained", return_value=torch.nn.Module()) as load:
        whole_model._load_whole(Mock(ranks=Mock(gpus=[0, 1])), Mock())
    assert load.call_args.kwargs["max_memory"] == {0: 800, 1: 800}


def test_the_token_mib_of_a_site_that_does_not_schedule_memory_is_no_limit(monkeypatch):
    from clusterq_ptq.runtime.memory import host_memory_bytes

    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert host_memory_bytes() == 100 * 2**20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert host_memory_bytes() > 100 * 2**20


def peak_bytes(work):
    """Of what torch allocates during `work`."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("kind", ["moe", "granite"])
def test_decoding_a_layer_of_experts_takes_little_more_than_the_layer(job, models, kind):
    from clusterq_ptq.exporters.hf import open_hf_export
    from clusterq_ptq.sources.skeleton import Skeleton
    from clusterq_ptq.storage.checkpoint import Checkpoint
    from clusterq_ptq.validation.exported_model import ExportedModel

    model = models(kind, num_hidden_layers=1, num_experts=16, num_local_experts=16)
    run, cpu = job("--recipe=fp8", "--no-eval", "--no-verify", model=model).here(), torch.device("cpu")
    skeleton = Skeleton(Checkpoint(model), cpu, False)
    exported = ExportedModel(skeleton, open_hf_export(run.export, cpu))
    mapped = min(run.export.glob("model-*")).stat().st_size  # counted, but never on a device
    assert 1 <= (peak_bytes(lambda: exported.read(0)) - mapped) / skeleton.largest_layer_bytes < 1.2


def test_reading_some_rows_for_the_solver_copies_only_those():
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer

    from clusterq_ptq.algorithms.solver.weights import Projection, Weights

    quantizer = TensorQuantizer(QuantizerAttributeConfig(num_bits=8, axis=0))
    gate, up = torch.randn(2, 512, 64)
    weights = Weights([Projection([weight], [quantizer], None, None, False) for weight in (gate, up)])
    rows = slice(508, 520)
    assert torch.equal(weights.read([0], rows).values[0].T, torch.cat([gate, up])[rows])
    assert peak_bytes(lambda: weights.read([0], rows)) < gate.nbytes / 4


def test_the_searchs_residuals_take_what_the_estimate_counts(monkeypatch):
    from clusterq_ptq.runtime.ranks import Ranks
    from clusterq_ptq.search import compensation

    monkeypatch.setattr(compensation, "WIDEST_PRICED_BLOCK", 32)
    inputs = torch.randn(512, 64, dtype=torch.bfloat16)
    peak = peak_bytes(lambda: compensation.residuals(inputs, Ranks(0, 1, torch.device("cpu")), 0.25))
    assert peak < inputs.nbytes + 3.2 * (4 * 512 * 32)


def test_the_sharded_loader_hands_out_one_layer_at_a_time():
    from clusterq_ptq.pipelines import whole_model

    with (
        patch.object(whole_model, "parallel_load_and_prepare_fsdp2", autospec=True) as load,
        patch.object(whole_model, "init_device_mesh"),
        patch.object(whole_model, "set_distribution_plan"),
    ):
        whole_model._load_sharded(Mock(ranks=Mock(world_size=2)), Mock())
    assert load.call_args.kwargs["broadcast_chunk_size"] == 1
