"""A model whose layers share keys and values is taken a layer at a time by the methods that ModelOpt lacks."""

import torch
from transformers import AutoModelForCausalLM

from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.sources.layer_calls import LayerCalls
from clusterq_ptq.sources.reading import source_reader
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.storage.checkpoint import Checkpoint
from payload.reader import differing_tensors

FLAGS = ("--recipe=w4a16", "--method=best", "--no-eval")


@torch.no_grad()
def test_two_streams_each_give_the_whole_models_states(models):
    folder, rows = models("shared_kv"), [[5, 6, 7, 8, 9]]
    ranks = Ranks.join("cpu")
    skeleton = Skeleton(Checkpoint(folder), ranks.device, False)
    skeleton.put_outside(source_reader(skeleton))
    batch = LayerCalls(skeleton, ranks, allow_shared_state=True).record(rows)
    other = batch.fork()
    other.hidden = other.hidden * 2
    for index, layer in enumerate(skeleton.layers):
        skeleton.put(source_reader(skeleton)(index))
        for stream in (batch, other):
            stream.hidden = stream.through(layer, index)
    whole = AutoModelForCausalLM.from_pretrained(folder).model(torch.tensor(rows), use_cache=False)
    assert skeleton.model.model.norm(batch.hidden).equal(whole.last_hidden_state)


def test_it_resumes_with_the_same_bytes_between_the_layers_that_share(job):
    straight = job(*FLAGS, kind="shared_kv").here()
    stopped = job(*FLAGS, kind="shared_kv", name="stopped", stop_at=2).here()
    resumed = stopped.again().here()
    calibration = resumed.report["calibration"]
    assert (calibration["loop"], calibration["resumed_layers"]) == ("layer-major", 2)
    assert differing_tensors(resumed.export, straight.export) == []
