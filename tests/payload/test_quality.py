"""KL, agreement and the answers, against transformers running the whole models."""

import math
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from clusterq_ptq.data.samples import draw_rows, make_samples
from clusterq_ptq.spec.options import parse_options
from clusterq_ptq.validation import scoring, sides
from payload.damage import after_export
from payload.reader import load_tensors
from payload.runs import Run, preset, run_on_ranks
from payload.tiny_models import VISION_KINDS

ANY_RISE = "--max-perplexity-increase=1e9"
# Large weights make rounding matter, and float32 keeps other noise from tipping it.
SHARP = {"initializer_range": 0.2, "dtype": "float32"}
INT8_WEIGHTS = """
metadata: {recipe_type: ptq}
quantize:
  algorithm: max
  quant_cfg:
    - {quantizer_name: '*', enable: false}
    - {quantizer_name: '*mlp*weight_quantizer', cfg: {num_bits: 8, axis: 0}}
    - {quantizer_name: '*lm_head.weight_quantizer', cfg: {num_bits: 8, axis: 0}}
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Flags for a recipe that transformers can follow, and for samples of many lengths."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "int8.yaml").write_text(INT8_WEIGHTS)
    (folder / "judged.txt").write_text(
        "".join(f"{n * n} " + "lengths differ "[n % 5 :] * (n % 3) + "\n" for n in range(11))
    )
    return f"--recipe={folder / 'int8.yaml'}", f"--eval-dataset={folder / 'judged.txt'}", ANY_RISE


def whole_models(run):
    source, export = (AutoModelForCausalLM.from_pretrained(run.model) for _ in range(2))
    exported = load_tensors(run.export)
    for name, weight in export.named_parameters():
        if f"{name}_scale" in exported:
            weight.data = exported[name].float() * exported[f"{name}_scale"].view(-1, 1)
    return source, export


def held_out(run):
    options = parse_options(run.argv)
    return make_samples(draw_rows(options), AutoTokenizer.from_pretrained(run.model), options).held_out


def jackknife(sums, tokens):
    """The mean a token, and its standard error by leaving out one sample at a time."""
    sums, tokens = torch.tensor(sums, dtype=torch.float64), torch.tensor(tokens)
    without_each = (sums.sum() - sums) / (tokens.sum() - tokens)
    return float(sums.sum() / tokens.sum()), math.sqrt(without_each.var(correction=0) * (len(sums) - 1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("gemma2", {"tie_word_embeddings": False, "final_logit_softcapping": 2.0}),
        ("shared_kv", {"tie_word_embeddings": False, "final_logit_softcapping": 3.0}),
    ],
)
@torch.no_grad()
def test_the_figures_and_answers_are_those_of_the_whole_models(
    job, models, inputs, monkeypatch, kind, settings
):
    monkeypatch.setattr(scoring, "LOGITS_A_CHUNK", 320 * 50)
    monkeypatch.setattr(sides, "_MOST_KEPT_IN_CPU_MEMORY", 0 if kind == "llama" else math.inf)
    run = job(*inputs, model=models(kind, **SHARP, **settings)).here()
    assert load_tensors(run.export)["lm_head.weight"].dtype == torch.int8
    source, export = whole_models(run)

    tokens, kl, agreeing, extra_loss = [], [], [], []
    for sample in map(torch.tensor, held_out(run)):
        before, after = (model(sample[None]).logits[0, :-1].log_softmax(-1) for model in (source, export))
        tokens.append(len(before))
        kl.append(float(torch.nn.functional.kl_div(after, before, log_target=True, reduction="sum")))
        agreeing.append(int((before.argmax(-1) == after.argmax(-1)).sum()))
        extra_loss.append(float((before - after).gather(1, sample[1:, None]).sum()))
    quality, perplexity = run.report["quality"], run.report["perplexity"]
    assert (quality["samples"], quality["tokens"], len(set(tokens)) > 3) == (11, sum(tokens), True)
    for name, sums in (("kl", kl), ("top1_agreement", agreeing)):
        mean, error = jackknife(sums, tokens)
        assert quality[name] == pytest.approx(mean, rel=2e-3)
        assert quality[f"{name}_stderr"] == pytest.approx(error, rel=0.2)
    mean, error = jackknife(extra_loss, tokens)
    assert perplexity["increase_percent"] == pytest.approx(100 * math.expm1(mean), abs=2e-3)
    assert perplexity["increase_percent_stderr"] == pytest.approx(100 * error, rel=0.2)

    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert len(run.report["answers"]) == 3
    for answer in run.report["answers"]:
        turn = [{"role": "user", "content": answer["prompt"]}]
        asked = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        for name, model in (("source", source), ("export", export)):
            written = model.generate(**asked, max_new_tokens=12, do_sample=False)[
                0, asked["input_ids"].shape[1] :
            ]
            assert (answer[name], answer["kind"]) == (
                tokenizer.decode(written, skip_special_tokens=True),
                "generated",
            )


@pytest.mark.parametrize(("dtype", "shift"), [("bfloat16", 8), ("float16", 64)])
@torch.no_grad()
def test_the_size_of_the_logits_does_not_change_the_figures(job, models, tmp_path, dtype, shift):
    """Adding one number to the whole head moves a token's logits alike, which leaves its distribution as it was."""
    original = models("llama", num_hidden_layers=1, tie_word_embeddings=False, **SHARP)
    model = AutoModelForCausalLM.from_pretrained(original, dtype=dtype)
    # Sixteenths stay exact when they are shifted.
    head = (16 * model.lm_head.weight).round() / 16
    reports = []
    for name, weight in (("plain", head), ("shifted", head + shift)):
        model.lm_head.weight.copy_(weight)
        model.save_pretrained(shutil.copytree(original, tmp_path / name))
        flags = "--recipe=fp8", "--kv-cache=none", ANY_RISE
        reports.append(job(*flags, model=tmp_path / name, name=f"{name}-fp8").here().report)
    plain, shifted = reports
    assert plain["quality"]["kl"] > 0
    assert shifted["quality"]["kl"] == pytest.approx(plain["quality"]["kl"], rel=1e-3)
    assert shifted["perplexity"]["before"] == pytest.approx(plain["perplexity"]["before"], rel=1e-4)


@torch.no_grad()
def test_a_model_too_large_to_keep_follows_given_answers_and_says_so(
    job, models, inputs, monkeypatch, tmp_path
):
    monkeypatch.setitem(sides._MOST_KEPT_BYTES, "cpu", 0)
    model = shutil.copytree(models("llama", **SHARP, tie_word_embeddings=False), tmp_path / "base")
    (model / "chat_template.jinja").unlink()
    run = job(*inputs, model=model).here()
    answer, tokenizer = run.report["answers"][0], AutoTokenizer.from_pretrained(model)
    assert (answer["prompt"], answer["kind"]) == ("The sky is blue because", "teacher-forced")
    given = tokenizer("The sky is blue because the air sca", return_tensors="pt")
    for name, whole in zip(("source", "export"), whole_models(run), strict=True):
        likeliest = whole(**given).logits[0, -13:-1].argmax(-1)
        assert answer[name] == tokenizer.decode(likeliest, skip_special_tokens=True)


@pytest.fixture(scope="module")
def counted(models, tmp_path_factory):
    """A run with a quantized cache, and how often validation read each tensor of each folder."""
    from clusterq_ptq.storage.checkpoint import Checkpoint

    reads = Counter()

    def read(checkpoint, keys, real=Checkpoint.read):
        tensors = real(checkpoint, keys)
        reads.update((checkpoint.folder, key) for key, tensor in tensors.items() if tensor.numel() > 1)
        return tensors

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clusterq_ptq.stages.attribute", lambda *_: [])  # It is no part of validation.
        after_export(patch, lambda _: patch.setattr(Checkpoint, "read", read))
        flags = "--recipe=fp8", "--kv-cache=nvfp4_cast", ANY_RISE
        return Run(models("moe", **SHARP), tmp_path_factory.mktemp("counted") / "out", flags).here(), reads


def test_verifying_measuring_and_answering_read_each_tensor_once(counted):
    run, reads = counted
    assert set(reads.values()) == {1}
    assert {key for folder, key in reads if folder == run.model} == set(load_tensors(run.model))
    assert run.report["verification"]["source_tensors"] == len(load_tensors(run.model))
    assert run.report["answers"][0]["kind"] == "generated"


def test_the_caches_share_is_what_goes_without_it(counted):
    run, _ = counted
    quality = run.report["quality"]
    without = run.again("--kv-cache=none", export=run.export.with_name("without")).here().report["quality"]
    assert quality["kl"] - quality["kv_cache_kl"] == pytest.approx(without["kl"], rel=1e-4)
    assert without["kv_cache_kl"] is None
    assert "With --kv-cache none the KL is" in run.report["advice"][0]


def test_a_second_validation_reuses_the_sources_outputs(job, monkeypatch):
    from clusterq_ptq.sources.layer_calls import Batch
    from clusterq_ptq.validation import verdict

    calls, validations = [], []

    def through(batch, layer, index, real=Batch.through):
        calls[-1] += 1
        return real(batch, layer, index)

    def measure(job, read_back, earlier, real=verdict._measure):
        monkeypatch.setattr(Batch, "through", through)
        for _ in range(2):
            calls.append(0)
            validations.append(
                real(job, read_back, validations[0].source_outputs if validations else earlier)
            )
        return validations[-1]

    monkeypatch.setattr(verdict, "_measure", measure)
    monkeypatch.setattr("clusterq_ptq.stages.attribute", lambda *_: [])
    assert job("--recipe=fp8", "--kv-cache=none").here().status == 0
    first, second = validations
    assert calls[0] == 2 * calls[1]
    assert (first.served, first.answers) == (second.served, second.answers)


@pytest.mark.slow
def test_damage_that_one_rank_finds_on_the_way_stops_them_all(job, tmp_path):
    damaged = [
        job("--recipe=fp8", kind=kind, name=kind, rig="cut_a_weight") for kind in ("llama", "shared_kv")
    ]
    run_on_ranks(2, damaged, tmp_path)
    for run in damaged:
        verification = run.report["verification"]
        assert (run.status, run.report["quality"]) == (1, None)
        (problem,) = verification["problems"]
        assert problem.startswith("model.layers.1.mlp.up_proj.weight decodes to shape [128, 128]")
        assert verification["source_tensors"] == len(load_tensors(run.model))


def test_an_unquantized_export_has_no_kl(job):
    report = job("--recipe=none", kind="nemotron_h").here().report
    assert (report["quality"]["kl"], report["quality"]["top1_agreement"], report["advice"]) == (0, 1, [])
    assert [answer["kind"] for answer in report["answers"]] == ["generated"] * 3
    assert all(answer["source"] == answer["export"] for answer in report["answers"])


@pytest.mark.parametrize(
    ("kind", "name", "most_error"),
    [
        ("llama", "q8_0", 0.01),
        ("gpt_oss", "mxfp4", 0.13),
        ("gpt_oss", "fp8_per_channel_per_token", 0.03),
        pytest.param("gpt_oss", "w4a8_nvfp4_fp8", 0.11, marks=pytest.mark.slow),
        pytest.param("llama", "w4a8_nvfp4_fp8", 0.11, marks=pytest.mark.slow),
        pytest.param("llama4", "mxfp8", 0.03, marks=pytest.mark.slow),
        pytest.param("llama4", "fp8_2d_blockwise_weight_only", 0.03, marks=pytest.mark.slow),
    ],
)
def test_rarer_layouts_are_decoded_and_measured(job, models, monkeypatch, tmp_path, kind, name, most_error):
    monkeypatch.setattr("clusterq_ptq.validation.export._WEIGHTS_A_PIECE", 3 * 128 * 256)
    report = job(preset(name, tmp_path), model=models(kind, num_hidden_layers=1)).here().report
    assert report["verification"]["level"] == "decoded"
    assert report["verification"]["worst_tensors"][0]["relative_error"] < most_error
    assert 0 < report["quality"]["kl"] < 0.01


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gpt_oss", "nvfp4"),
        ("falcon", "fp8"),
        ("llama", "nvfp4_svdquant"),
        pytest.param("llama", "nvfp4_awq_lite", marks=pytest.mark.slow),
        pytest.param("llama4", "nvfp4", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_the_kl_is_that_of_modelopts_simulation(job, models, tmp_path, kind, name):
    """Each of these multiplies by its weights in a way of its own, and the inputs have to be rounded all the same."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

    from clusterq_ptq.quantizers.plain_kernels import plain_kernels
    from payload.baseline import calibrate_stock

    model = models(kind, num_hidden_layers=1, **SHARP)
    run = job(preset(name, tmp_path), "--kv-cache=none", ANY_RISE, model=model).here()
    with plain_kernels():
        simulated, samples = calibrate_stock(parse_options(run.argv))
        requantize_resmooth_fused_llm_layers(simulated)
    tokens = torch.tensor(samples.held_out)
    auto_class = AutoModelForImageTextToText if kind in VISION_KINDS else AutoModelForCausalLM
    before = auto_class.from_pretrained(model)(input_ids=tokens).logits[:, :-1].float().log_softmax(-1)

    def distance():
        with plain_kernels():
            after = simulated(input_ids=tokens).logits[:, :-1].float().log_softmax(-1)
        return abs(run.report["quality"]["kl"] / (before.exp() * (before - after)).sum(-1).mean() - 1)

    with_inputs_rounded = distance()
    mtq.disable_quantizer(simulated, "*input_quantizer")
    assert with_inputs_rounded < min(0.05, distance() / 4)
