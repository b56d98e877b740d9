"""The payload on CUDA, on one rank and on two: real GPUs where there are some, and otherwise the stand-in."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import pytest

from clusterq_ptq.spec.errors import ErrorCode
from payload import rigs, trained
from payload.gpus import CAN_STAND_IN, needs_stand_in
from payload.reader import differing_tensors, load_tensors
from payload.runs import Run, run_on_ranks

pytestmark = pytest.mark.gpu

SEQUENTIAL, WHOLE_MODEL = "layer-major", "ordinary"


class Case(NamedTuple):
    kind: str
    flags: str
    pipeline: str = SEQUENTIAL
    ranks: tuple = (1, 2)
    # Its sums depend on how the samples are shared out, so it is held against as many ranks on the CPU.
    sums: bool = False
    # It takes the model's folder and a new one, and returns another kind of source.
    source: Callable | None = None


def lora(model, folder):
    trained.train_adapter(model, folder, target_modules=["q_proj", "down_proj"])
    return folder


def fp8_blocks(model, folder):
    return trained.save_fp8(model, folder, folder.with_name("plain"))[0]


def mxfp4(model, folder):
    return trained.save_mxfp4(model, folder, folder.with_name("plain"))[0]


SMALL_MOE = Case("moe", "--recipe=fp8 --kv-cache=fp8")
SHARED_KV = Case("shared_kv", "--recipe=nvfp4", WHOLE_MODEL)
QUICK = (
    Case("nemotron_h", "--recipe=nvfp4"),
    SMALL_MOE,
    Case("moe", "--recipe=w4a16 --method=best", sums=True),
    # Without --serve-on, a search chooses for the GPU that it runs on.
    Case("llama", "--recipe=auto --max-kl=0.002 --serve-on=h100", ranks=(1,), source=lora),
    SHARED_KV,
)
SLOW = (
    *(
        Case("moe", f"--recipe={recipe} --method=max")
        for recipe in ("w4a16", "w8a8", "fp8_block", "nvfp4a16")
    ),
    Case("llama4", "--recipe=fp8_dynamic --method=max"),
    Case("moe", "--recipe=nvfp4 --export-format=compressed-tensors --loop=ordinary", WHOLE_MODEL),
    *(
        Case(kind, "--recipe=nvfp4")
        for kind in ("mixtral", "sliding", "gpt_neox", "gpt2", "gpt_oss", "llama4")
    ),
    *(Case("moe", f"--recipe={recipe}") for recipe in ("mxfp4", "mxfp8", "none")),
    Case("qwen2_moe", "--recipe=nvfp4 --method=awq", ranks=(1,)),
    Case("llama", "--recipe=w4a8_awq", ranks=(1,)),
    Case("nemotron_h", "--recipe=fp8 --loop=ordinary", WHOLE_MODEL),
    Case("llama", "--recipe=int8_sq"),
    Case("llama", "--recipe=int4_awq", sums=True),
    Case("moe", "--recipe=w4a16 --method=awq", sums=True),
    Case("nemotron_h", "--recipe=nvfp4 --method=gptq", sums=True),
    Case("shared_kv", "--recipe=w4a16 --method=gptq", sums=True),
    Case("gpt_oss", "--recipe=nvfp4a16 --method=local_hessian --engine=sglang", ranks=(1,), source=mxfp4),
    Case("moe", "--recipe=nvfp4 --method=mse", ranks=(1,)),
    Case("moe", "--recipe=fp8_block", ranks=(1,), source=fp8_blocks),
    Case("shared_kv", "--recipe=fp8_dynamic --method=max", WHOLE_MODEL),
    Case("moe", "--recipe=auto --max-kl=0.002 --serve-on=h100", ranks=(2,), sums=True),
)


def table():
    for case in (*QUICK, *SLOW):
        marks = [pytest.mark.slow] if case in SLOW else []
        for ranks in case.ranks:
            yield pytest.param(case, ranks, marks=marks, id=f"{case.kind} {case.flags} on {ranks}")


@pytest.fixture(scope="module")
def new_run(models, tmp_path_factory):
    @cache
    def source_of(case):
        if not case.source:
            return models(case.kind)
        return case.source(models(case.kind), tmp_path_factory.mktemp("source") / "source")

    def make(case, device, **fields):
        flags = tuple(case.flags.split())
        return Run(source_of(case), tmp_path_factory.mktemp("run") / "out", flags, device, **fields)

    return make


@pytest.fixture(scope="module")
def on_cpu(new_run):
    @cache
    def run(case):
        with rigs.products_in_16_bits(None, None):
            return new_run(case, "cpu").here()

    return run


@pytest.fixture(scope="module")
def on_gpus(new_run, tmp_path_factory):
    """`on_gpus(cases, ranks)` holds the finished runs of one launch, by their cases or their names."""

    @cache
    def launch(cases, ranks):
        runs = {case: new_run(case, "cuda") for case in cases if ranks in case.ranks}
        if ranks > 1:
            runs |= {
                (case, "cpu"): new_run(case, "cpu", rig="products_in_16_bits") for case in runs if case.sums
            }
        if cases is QUICK and ranks == 1:
            runs["planted bug"] = new_run(SMALL_MOE, "cuda", rig="zeros_left_on_the_host")
            runs["small GPU"] = new_run(SMALL_MOE, "cuda", gpu_bytes=100_000)
        run_on_ranks(ranks, list(runs.values()), tmp_path_factory.mktemp("launch"))
        return runs

    return launch


@pytest.mark.parametrize(("case", "ranks"), list(table()))
def test_cuda_gives_what_the_cpu_gives(on_gpus, on_cpu, case, ranks):
    runs = on_gpus(QUICK if case in QUICK else SLOW, ranks)
    run = runs[case]
    assert run.status == 0
    assert run.report["world_size"] == ranks
    assert run.report["calibration"]["loop"] == case.pipeline
    assert run.report["verification"]["problems"] == []
    expected = runs.get((case, "cpu")) or on_cpu(case)
    if not CAN_STAND_IN:
        check_is_close(run, expected)
        return
    assert differing_tensors(run.export, expected.export) == []
    assert run.report["quality"]["kl"] == pytest.approx(expected.report["quality"]["kl"], rel=0.01)
    for rank in range(ranks):
        use = run.gpu_use(rank)
        assert use.kernel_calls > 0
        assert (use.collectives > 0) == (ranks > 1)


def check_is_close(run, on_cpu):
    """A real GPU sums in another order, so its activations differ in their last bits."""
    expected, got = load_tensors(on_cpu.export), load_tensors(run.export)
    assert got.keys() == expected.keys()
    for name, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
    assert run.report["perplexity"]["after"] == pytest.approx(on_cpu.report["perplexity"]["after"], rel=0.05)


def error_of(run):
    (error,) = [event for event in run.events() if event["event"] == "error"]
    return error


def test_a_planted_device_bug_passes_on_the_cpu_and_fails_on_cuda(on_gpus, new_run):
    with rigs.zeros_left_on_the_host(None, None):
        assert new_run(SMALL_MOE, "cpu").here().status == 0
    run = on_gpus(QUICK, 1)["planted bug"]
    assert run.status == 1
    assert "same device" in error_of(run)["message"]
    assert not run.export.exists()


@needs_stand_in
def test_a_gpu_that_is_too_small_fails_with_that_cause(on_gpus):
    run = on_gpus(QUICK, 1)["small GPU"]
    assert error_of(run)["code"] == ErrorCode.GPU_OUT_OF_MEMORY
    assert 0 < run.gpu_use().peak_bytes <= run.gpu_bytes


@needs_stand_in
def test_a_job_on_the_cpu_leaves_the_gpus_that_it_sees_alone(new_run, on_cpu, tmp_path):
    # A launch of its own, since ranks that have met over NCCL are no CPU job's.
    run = new_run(SHARED_KV, "cpu")
    run_on_ranks(2, [run], tmp_path, sees_gpus=True)
    assert run.status == 0
    assert differing_tensors(run.export, on_cpu(SHARED_KV).export) == []
    assert run.gpu_use().kernel_calls == 0
