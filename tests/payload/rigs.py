"""Conditions for a run on several ranks. Each is entered on every rank, around that one run."""

import contextlib
import errno
import json
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch


def nothing(ranks, options):
    return contextlib.nullcontext()


def products_in_16_bits(ranks, options):
    """The CPU multiplies as the stand-in for CUDA does, and not in FP32, so that both give the same bytes."""
    return patch("clusterq_ptq.runtime.cpu_products._WideProducts", contextlib.nullcontext)


def zeros_left_on_the_host(ranks, options):
    """A planted bug: as if the payload forgot `device=` where it makes a tensor of zeros."""
    import torch

    def zeros(*shape, device=None, real=torch.zeros, **flags):
        return real(*shape, **flags)

    return patch.object(torch, "zeros", zeros)


def last_rank_cannot_read_the_export(ranks, options):
    from clusterq_ptq.storage import checkpoint

    def safe_open(path, *args, real=checkpoint.safe_open):
        if path.parent.name == "checkpoint" and ranks.rank == ranks.world_size - 1:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return real(path, *args)

    return patch.object(checkpoint, "safe_open", safe_open)


def short_of_memory(ranks, options):
    """The node has no memory to spare, so the layers are streamed and the activations go to disk."""
    return patch.dict(os.environ, SLURM_MEM_PER_NODE="2")


@contextlib.contextmanager
def counting_reads(ranks, options):
    """Notes each tensor that is read from the source, with its bytes, and whether that was ahead of its use."""
    from clusterq_ptq.storage.checkpoint import Checkpoint

    def read(checkpoint, keys, real=Checkpoint.read):
        tensors = real(checkpoint, keys)
        if checkpoint.folder == Path(options.model):
            is_ahead = threading.current_thread() is not threading.main_thread()
            for name, tensor in tensors.items():
                note([name, tensor.nbytes, is_ahead])
        return tensors

    with _notes(ranks, options) as note, patch.object(Checkpoint, "read", read):
        yield


def summed_algorithm(ranks, options):
    from payload.summed_algorithm import registered

    return registered()


@contextlib.contextmanager
def summed_algorithm_short_of_memory(ranks, options):
    with summed_algorithm(ranks, options), short_of_memory(ranks, options):
        yield


@contextlib.contextmanager
def two_nodes_with_their_own_caches(ranks, options):
    """Rank 0 is on one node and the others on a second, whose cache lacks a file. Notes who does what, and when."""
    import torch.distributed as dist

    from clusterq_ptq import prepare
    from clusterq_ptq.sources import skeleton

    cache = options.run_dir / ("cache-a" if ranks.rank == 0 else "cache-b")

    def download(settings, *_, real=prepare.locate):
        note(["download", time.time()])
        return real(replace(settings, model=str(shutil.copytree(settings.model, cache))))

    def exists(path, real=Path.exists, **flags):
        return real(path, **flags) and not (ranks.rank and path.match("cache-a/tokenizer.json"))

    def build(folder, trust_remote_code, real=skeleton.build_empty_model):
        note([f"build from {folder.name}", time.time()])
        model = real(folder, trust_remote_code)
        note(["built", time.time()])
        return model

    def noting_patience(real):
        def collective(*args, group=None, **flags):
            if group is not None:
                note(["patient wait", time.time()])
            return real(*args, group=group, **flags)

        return collective

    with (
        _notes(ranks, options) as note,
        patch.dict(os.environ, SLURMD_NODENAME=cache.name),
        patch.object(Path, "exists", exists),
        patch.object(prepare, "locate", download),
        patch.object(prepare, "locate_again", download),
        patch.object(prepare, "build_empty_model", build),
        patch.object(skeleton, "build_empty_model", build),
        patch.object(dist, "all_gather_object", noting_patience(dist.all_gather_object)),
        patch.object(dist, "broadcast_object_list", noting_patience(dist.broadcast_object_list)),
    ):
        yield


@contextlib.contextmanager
def _notes(ranks, options):
    notes = []
    yield notes.append
    (options.run_dir / f"notes-{ranks.rank}.json").write_text(json.dumps(notes))


@contextlib.contextmanager
def cut_a_weight(ranks, options):
    """The export loses half of a weight in the layer that the second rank reads."""
    import pytest

    from payload.damage import after_export, changing

    def damage(folder):
        ranks.on_rank_zero(lambda: changing("model.layers.1.mlp.up_proj.weight", lambda t: t[:128])(folder))

    with pytest.MonkeyPatch.context() as monkeypatch:
        after_export(monkeypatch, damage)
        yield
