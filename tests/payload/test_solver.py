"""The solver of GPTQ on single layers: against the published algorithm, and on inputs that are hard for it."""

import copy
import math
from pathlib import Path

import modelopt.torch.quantization as mtq
import pytest
import torch
from torch import nn

from clusterq_ptq.algorithms.best import Best
from clusterq_ptq.algorithms.gptq import Gptq
from clusterq_ptq.algorithms.inputs import Feed, Inputs, LastFeed
from clusterq_ptq.algorithms.local_hessian import LocalHessian
from clusterq_ptq.algorithms.maximum import Maximum
from clusterq_ptq.algorithms.solver.factoring import damping, factor
from clusterq_ptq.algorithms.solver.grids import Grid
from clusterq_ptq.algorithms.solver.original_stream import OriginalStream
from clusterq_ptq.algorithms.solver.rounding import Effort, round_columns
from clusterq_ptq.algorithms.solver.stages import trace_stages
from clusterq_ptq.algorithms.solver.statistics import Statistics
from clusterq_ptq.algorithms.solver.weights import Columns
from clusterq_ptq.modelopt_private.calibrating import start_observing
from clusterq_ptq.quantizers.insertion import named_quantizers
from clusterq_ptq.quantizers.plain_kernels import plain_kernels
from clusterq_ptq.quantizers.row_scales import take_inputs_of_any_shape
from clusterq_ptq.recipe import ALL_OFF, Recipe
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.runtime.stash import Stash
from clusterq_ptq.sources.layer_calls import Batch
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.spec.schemes import SCHEMES

WIDTH = 128
CPU = torch.device("cpu")
ALONE = Ranks(0, 1, CPU)
INT4 = Grid(4, -8, 7, 32, False, None, torch.bfloat16, True)
MX_BLOCKS = {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}
RULES = {name: scheme.rules() for name, scheme in SCHEMES.items() if scheme.element} | {
    "mxfp4": [{"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": (2, 1), "block_sizes": MX_BLOCKS}}],
    "mxfp8": [{"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": (4, 3), "block_sizes": MX_BLOCKS}}],
    "mixture": [*SCHEMES["w4a16"].rules(), *SCHEMES["fp8"].rules("*up."), *SCHEMES["nvfp4"].rules("*down.")],
}


@pytest.fixture(autouse=True)
def as_in_a_job():
    torch.manual_seed(0)
    with torch.no_grad(), plain_kernels():
        yield


def correlated(tokens, seed=1):
    """Inputs with a few strong directions, as a model's have."""
    mixing = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    mixing *= torch.logspace(0, -1.5, WIDTH)[:, None] / 4
    return torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(seed)) @ mixing


def statistics_of(*inputs):
    statistics = Statistics(len(inputs), inputs[0].shape[1], CPU)
    statistics.add(torch.stack(inputs))
    statistics.tokens += len(inputs[0])
    statistics.combine(ALONE)
    return statistics


def solved(weights, statistics, effort=Effort(9), grid=INT4):  # noqa: B008
    return round_columns(Columns(grid, weights.clone()), factor(statistics, grid), effort)[0]


def output_error(weights, rounded):
    return (correlated(2048, seed=2) @ (weights - rounded)).square().mean().item()


def test_the_hessian_is_whole_though_half_is_computed():
    inputs = torch.randn(50, 900)
    assert torch.allclose(statistics_of(inputs).hessian[0], inputs.T @ inputs, atol=1e-4)


def test_with_fixed_scales_it_is_the_published_algorithm():
    weights, statistics = torch.randn(1, WIDTH, 24), statistics_of(correlated(1024))
    grid = Grid(4, -8, 7, WIDTH, True, None, torch.float32, False)
    columns = Columns(grid, weights.clone(), fixed_scales=torch.full((1, 1, 24), 0.5))
    ours, _ = round_columns(columns, factor(statistics, grid), Effort(1))

    hessian = (statistics.hessian[0] + damping(statistics)[0].diag()).double()
    inverse, left, theirs = hessian.inverse(), weights[0].double(), torch.empty(WIDTH, 24)
    for column in hessian.diag().argsort(descending=True):
        theirs[column] = (left[column] / 0.5).round().clamp(-8, 7) * 0.5
        left = left - inverse[:, column, None] * (left[column] - theirs[column]) / inverse[column, column]
        inverse = inverse - inverse[:, column, None] * inverse[column] / inverse[column, column]
        inverse[column, column] = 1
    assert torch.allclose(ours[0], theirs, atol=1e-5)


def test_each_further_effort_lowers_the_error():
    weights, statistics = torch.randn(1, WIDTH, 256), statistics_of(correlated(4096))
    signed = Grid(4, -8, 7, 32, False, None, torch.bfloat16, True, True)
    efforts = Effort(14), Effort(14, True), Effort(14, True, True)
    results = [solved(weights, statistics, effort) for effort in efforts]
    errors = [
        output_error(weights, each) for each in (*results, solved(weights, statistics, efforts[2], signed))
    ]
    assert errors == sorted(errors, reverse=True)


def test_a_batch_is_solved_as_its_members_are():
    inputs, weights = [correlated(512), correlated(512, seed=3).flip(1)], torch.randn(2, WIDTH, 16)
    together = solved(weights, statistics_of(*inputs), Effort(14, True, True))
    for index in range(2):
        alone = solved(weights[index, None], statistics_of(inputs[index]), Effort(14, True, True))
        assert torch.allclose(together[index], alone[0], atol=1e-5)


@pytest.mark.parametrize("fault", ["zeros", "dead columns", "indefinite", "few tokens"])
def test_a_poor_hessian_does_no_harm(fault):
    inputs = correlated(4 if fault == "few tokens" else 512)
    inputs[:, : {"zeros": WIDTH, "dead columns": 40}.get(fault, 0)] = 0
    statistics, weights = statistics_of(inputs), torch.randn(1, WIDTH, 16)
    if fault == "indefinite":
        statistics.hessian[0, 0, 1] = statistics.hessian[0, 1, 0] = 1e9
    weights[:, :32, 0] = 0
    assert factor(statistics, INT4).fell_back.item() == (fault in ("indefinite", "few tokens"))
    rounded = solved(weights, statistics, Effort(14, True, True))
    assert (rounded - weights).norm() < 0.2 * weights.norm()
    assert rounded[:, :32, 0].abs().max() < 0.1


def test_one_enormous_token_does_not_drown_the_rest():
    inputs, weights = correlated(2048), torch.randn(1, WIDTH, 256)
    usual = output_error(weights, solved(weights, statistics_of(inputs)))
    inputs[0, 5] = 3e4
    assert output_error(weights, solved(weights, statistics_of(inputs))) < 1.1 * usual


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        # They are declared in another order than they run in.
        self.down, self.up, self.other = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, hidden):
        return self.down(nn.functional.silu(self.other(hidden)) * self.up(hidden))


class Moe(nn.Module):
    """The first three experts take turns, and the fourth is idle."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Mlp() for _ in range(4))

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        output = torch.zeros_like(tokens)
        for number in range(3):
            output[number::3] = self.experts[number](tokens[number::3])
        return output.view_as(hidden)


class Layer(nn.Module):
    def __init__(self, second=Mlp, gain=1.0, after=nn.Identity):
        super().__init__()
        self.first, self.second, self.gain, self.after = Mlp(), second(), gain, after()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, hidden):
        hidden += self.gain * self.first(self.norm(hidden))
        return hidden + self.after(self.second(self.norm(hidden)))


def prepared(layer, rules, tokens=1536):
    """Return a copy of the layer with quantizers, and its inputs, as the pipeline leaves them."""
    layer = copy.deepcopy(layer)
    norms_off = {"quantizer_name": "*norm*", "enable": False}, {"quantizer_name": "after*", "enable": False}
    mtq.quantize(layer, {"quant_cfg": [ALL_OFF, *rules, *norms_off], "algorithm": None})
    take_inputs_of_any_shape(layer)
    start_observing(layer)
    for quantizer in named_quantizers(layer).values():
        quantizer.disable_calib()

    def feed(hidden, kind=Feed, original=None):
        batch = Batch(torch.zeros(1), hidden.to(layer.norm.weight.dtype, copy=True), {})
        return kind(batch, layer, lambda part, batch: part(batch.hidden), original)

    feeds = [feed(hidden, original=feed(hidden)) for hidden in correlated(tokens).view(3, 1, -1, WIDTH)]
    probe = feed(correlated(2)[None], LastFeed)
    return layer, Inputs(feeds, probe, Stash(CPU, Path("unused"), math.inf, math.inf))


def fitted(method, layer, rules):
    layer, inputs = prepared(layer, rules)
    recipe = Recipe("test", {"quant_cfg": rules, "algorithm": "max"})
    method.declare(layer, recipe)
    algorithm = method(layer, "layer.", recipe, ALONE)
    algorithm.calibrate(inputs)
    algorithm.finish()
    return algorithm, inputs


def layer_error(layer, algorithm):
    hidden = correlated(1536, seed=2)[None].to(layer.norm.weight.dtype)
    return (algorithm.module(hidden.clone()) - layer(hidden.clone())).float().square().mean().item()


@pytest.mark.parametrize("name", RULES)
def test_every_format_gains_and_keeps_its_rounding(name):
    layer = Layer()
    results = {method: fitted(method, layer, RULES[name]) for method in (Maximum, LocalHessian, Gptq, Best)}
    errors = {method: layer_error(layer, algorithm) for method, (algorithm, _) in results.items()}
    assert max(errors[Best], errors[Gptq]) < errors[Maximum]
    # What w8a8 loses here is nearly all in its rounded inputs, which no weight can take back.
    assert errors[Best] < errors[Gptq] * (1.01 if name == "w8a8" else 1)
    assert errors[LocalHessian] < 1.02 * errors[Maximum]

    for method in (LocalHessian, Gptq, Best):
        algorithm, inputs = results[method]
        for linear in algorithm.module.modules():
            if isinstance(linear, nn.Linear):
                assert torch.allclose(linear.weight_quantizer(linear.weight), linear.weight, atol=1e-6)
        # What was handed on, from outputs that were kept, is what the finished layer gives.
        again = algorithm.module(correlated(1536).view(3, 1, -1, WIDTH)[0].clone())
        assert (inputs.feeds[0].hidden - again).abs().median() < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["w4a16", "w8a16"])
def test_scales_are_exact_in_the_models_type(name, dtype):
    algorithm, _ = fitted(Best, Layer().to(dtype), RULES[name])
    quantizer = algorithm.module.first.up.weight_quantizer
    scales = quantizer.amax / quantizer.maxbound
    assert torch.allclose(scales.to(dtype).float(), scales, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("name", "maximum"), [("fp8", "amax"), ("nvfp4", "global_amax")])
def test_linears_with_one_input_share_the_tensors_scale(name, maximum):
    layer = Layer()
    layer.first.up.weight *= 3
    mlp = fitted(Gptq, layer, RULES[name])[0].module.first
    assert getattr(mlp.up.weight_quantizer, maximum) == getattr(mlp.other.weight_quantizer, maximum)


def test_stages_are_found_by_running():
    layer, inputs = prepared(Layer(), RULES["w4a16"])
    stages = trace_stages(layer, inputs.probe).stages
    assert [(stage.name, len(stage.modules)) for stage in stages] == [
        ("first.other", 2),
        ("first.down", 1),
        ("second.other", 2),
        ("second.down", 1),
    ]


@pytest.mark.parametrize(
    ("settings", "writers"),
    [
        ({}, ["first.down", "second.down"]),
        ({"gain": 0.22}, ["first.down", "second.down"]),
        ({"after": lambda: nn.LayerNorm(WIDTH)}, ["first.down"]),
    ],
)
def test_only_what_is_added_to_the_stream_aims_at_it(settings, writers):
    layer, inputs = prepared(Layer(**settings), RULES["w4a16"])
    stages = trace_stages(layer, inputs.probe).stages
    original = OriginalStream(stages, inputs, ALONE)
    assert [stage.name for stage in stages if original.writes_to_stream(stage)] == writers


def test_best_takes_back_an_error_of_earlier_layers():
    layer = Layer()
    fitting, inputs = prepared(layer, RULES["w8a16"])
    for feed in inputs.feeds:
        feed.hidden.mul_(0.9)
    wanted = layer(inputs.feeds[0].original.hidden.clone())
    gap = (layer(inputs.feeds[0].hidden.clone()) - wanted).norm()
    Best(fitting, "", Recipe("test", {}), ALONE).calibrate(inputs)
    assert torch.equal(inputs.feeds[0].original.hidden, wanted)
    assert (inputs.feeds[0].hidden - wanted).norm() < 0.95 * gap


def test_a_linear_runs_once_for_each_batch_and_stream():
    layer, inputs = prepared(Layer(), RULES["w4a16"])
    calls = []
    layer.first.up.input_quantizer.register_forward_pre_hook(lambda _, args: calls.append(args[0].shape[1]))
    Gptq(layer, "", Recipe("test", {}), ALONE).calibrate(inputs)
    assert calls.count(512) == len(inputs.feeds)


@pytest.mark.parametrize("name", ["w4a16", "nvfp4"])
def test_experts_that_are_separate_linears(name):
    layer = Layer(second=Moe)
    layer.first.down.weight *= 0  # The experts' error is then all there is.
    results = {method: fitted(method, layer, RULES[name])[0] for method in (Maximum, Gptq, Best)}
    errors = {method: layer_error(layer, algorithm) for method, algorithm in results.items()}
    assert errors[Best] < errors[Gptq] < 0.8 * errors[Maximum]
    assert results[Best].fallback_experts == {"layer.second.experts": [3]}
    idle, source = results[Best].module.second.experts[3].up.weight, layer.second.experts[3].up.weight
    assert 0 < (idle - source).norm() < 0.12 * source.norm()


def test_a_model_that_gives_nan_is_refused_with_the_place():
    layer = Layer()
    layer.first.up.bias[0] = math.nan
    with pytest.raises(JobError, match=r"NaN or infinity at layer\.first\.down"):
        fitted(Gptq, layer, RULES["w4a16"])
