"""Where AWQ finds that it can fold its scales, in each kind of layer, and that a fold changes no output."""

import copy

import pytest
import torch
from torch import nn

from clusterq_ptq.algorithms.folding.finding import find_folds
from clusterq_ptq.algorithms.folding.folds import NormFold
from clusterq_ptq.algorithms.inputs import LastFeed
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.sources.layer_calls import Batch, LayerCalls
from clusterq_ptq.sources.reading import source_reader
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.storage.checkpoint import Checkpoint

CPU = torch.device("cpu")
QKV = "q_proj k_proj v_proj"
ATTENTION = [f"norm: {QKV}", "rows: o_proj"]
LLAMA = [*ATTENTION, "norm: gate_proj up_proj", "rows: down_proj"]
EXPERTS = ["norm: experts gate", "rows: experts"]
# For a layer of a tiny model: what takes each fold, and which modules read it.
FOLDS = {
    ("llama", 0): LLAMA,
    ("gemma2", 0): LLAMA,
    ("moe", 0): [*ATTENTION, *EXPERTS],
    ("phi3", 0): ["norm: qkv_proj", "rows: o_proj", "norm: gate_up_proj", "rows: down_proj"],
    # One norm feeds both branches, and GELU lets no scale through.
    ("gptj", 0): [f"norm: {QKV} fc_in", "rows: out_proj"],
    ("gpt_neox", 0): ["norm: query_key_value", "rows: dense", "norm: dense_h_to_4h"],
    ("gpt2", 0): ["norm: c_attn", "rows: c_proj", "norm: c_fc"],
    ("opt", 0): [f"norm: {QKV}", "rows: out_proj", "norm: fc1", "rows: fc2"],
    # The norms come after their blocks.
    ("olmo2", 0): ["rows: o_proj", "rows: down_proj"],
    # Its norms add 1 to their weights, and its ReLU is squared.
    ("nemotron", 0): [*ATTENTION, "norm: up_proj", "rows: down_proj"],
    ("qwen2_moe", 0): [
        *ATTENTION,
        *("norm: experts gate gate_proj up_proj shared_expert_gate", "rows: experts", "rows: down_proj"),
    ],
    ("deepseek_v3", 1): [
        *("norm: q_a_proj kv_a_proj_with_mqa", "norm: q_b_proj", "norm: kv_b_proj", "rows: o_proj"),
        *("norm: experts gate gate_proj up_proj", "rows: experts", "rows: down_proj"),
    ],
    ("nemotron_h", 0): ["norm: in_proj", "norm: out_proj"],
    # Its experts clamp, and add 1 to the up projection.
    ("gpt_oss", 0): [*ATTENTION, "norm: experts router"],
    # Its experts are given the tokens times their gates, which no search for readers sees.
    ("llama4", 0): [*ATTENTION, "rows: experts", "rows: down_proj"],
}


def describe(part, fold):
    names = {module: name.rpartition(".")[2] for name, module in part.named_modules()}
    readers = [names[reader.modules[0]] for reader in fold.readers]
    return ["norm:" if isinstance(fold, NormFold) else "rows:", *readers]


def check_folds(part, probe, expected):
    torch.manual_seed(0)
    for parameter in part.parameters():
        if parameter.dim() == 1:  # A new model's norms are all alike, and its biases zero.
            parameter += 0.2 * torch.randn_like(parameter)
    original = copy.deepcopy(part.state_dict())
    folds = find_folds(part, probe, lambda _: True)
    torch.testing.assert_close(part.state_dict(), original, rtol=0, atol=0)
    found = sorted(sorted(describe(part, fold)) for fold in folds)
    assert found == sorted(sorted(line.split()) for line in expected)

    hidden = torch.randn_like(probe.hidden)
    before = probe.run(hidden=hidden)
    for fold in folds:
        fold.apply(torch.randn(fold.count, int(fold.sources.max()) + 1).exp()[:, fold.sources])
    torch.testing.assert_close(probe.run(hidden=hidden), before, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "index"), FOLDS)
@torch.no_grad()
def test_the_folds_of_each_kind_of_layer(models, kind, index):
    skeleton = Skeleton(Checkpoint(models(kind)), CPU, False)
    skeleton.put_outside(source_reader(skeleton))
    skeleton.put(source_reader(skeleton)(index))
    skeleton.model.float()
    part, calls = skeleton.layers[index], LayerCalls(skeleton, Ranks(0, 1, CPU))
    probe = LastFeed(calls.probe, part, lambda module, batch: batch.through(module, index))
    check_folds(part, probe, FOLDS[kind, index])


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, tokens):
        return self.w2(self.w1(tokens).sigmoid() * self.w3(tokens))


class ListedExperts(nn.Module):
    """Experts as a model's own code holds them. The probe reaches two of the eight at most."""

    def __init__(self, stream_reads_the_norm):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(16), nn.Linear(16, 8)
        self.experts = nn.ModuleList(Expert() for _ in range(8))
        self.stream_reads_the_norm = stream_reads_the_norm

    def forward(self, hidden):
        tokens = self.norm(hidden)
        choices = self.gate(tokens).argmax(-1)
        output = (tokens if self.stream_reads_the_norm else hidden).clone()
        for number, expert in enumerate(self.experts):
            output[choices == number] += expert(tokens[choices == number])
        return output


@pytest.mark.parametrize("stream_reads_the_norm", [False, True])
@torch.no_grad()
def test_experts_that_the_probe_misses_are_folded_with_the_others(stream_reads_the_norm):
    part = ListedExperts(stream_reads_the_norm)
    # Zeros, as a padding token gives, would let any fold pass.
    batch = Batch(torch.ones(1, 2), torch.zeros(1, 2, 16), {})
    probe = LastFeed(batch, part, lambda module, batch: module(batch.hidden))
    check_folds(part, probe, ["rows: w2", *([] if stream_reads_the_norm else ["norm: gate w1 w3"])])
