"""`fetch`."""

from pathlib import Path
from typing import Annotated

import typer

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.cli.options import JsonFlag, SiteOption
from clusterq.cli.output import out, print_json, print_problem, say


def fetch(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, or an adapter whose base is one.", show_default=False)
    ] = None,
    revision: Annotated[
        str | None, typer.Option("--revision", metavar="REVISION", help="Its branch, tag or commit.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(metavar="ID", help="A LoRA adapter for it.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="ID", help="A tokenizer for it.")] = None,
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID@REVISION", help="The revision of an adapter, base, tokenizer or datasets/ID."
        ),
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the one that a job would use.")
    ] = None,
    dataset_config: Annotated[
        str | None, typer.Option(metavar="NAME", help="The data set's configuration.")
    ] = None,
    cache: Annotated[Path | None, typer.Option(help="Default: the profile's, or Hugging Face's own.")] = None,
    site: SiteOption = None,
    json_output: JsonFlag = False,
) -> None:
    """Download a model and its calibration data into the cache, so that the job needs no network.

    Example: clusterq fetch HuggingFaceTB/SmolLM2-135M-Instruct --dataset wikitext
    """
    from clusterq.plan.profile import load_profile
    from clusterq.services import fetch as actions
    from clusterq_ptq.spec.source.files import path_of

    if not model and not dataset:
        raise BadInput("There is nothing to fetch.", "Name a model, or give --dataset.")
    source = {"model": model, "revision": revision, "adapter": adapter, "tokenizer": tokenizer}
    if not model and any(source.values()):
        raise BadInput("--revision, --adapter and --tokenizer are for a model.", "Name it too.")
    data = {"dataset": dataset, "dataset_config": dataset_config, "pin": pin}
    job, runtime = actions.job_to_fetch_for(load_profile(site), source | data, cache)
    fetched: dict[str, str] = {}
    its_tokenizer = None
    if model:
        say(f"Fetching {model}")
        parts = actions.fetch_model(job, runtime)
        its_tokenizer = parts.tokenizer
        roles = {
            "model": parts.model,
            "base": parts.weights,
            "adapter": parts.adapter,
            "tokenizer": its_tokenizer,
        }
        for role, part in roles.items():
            if part and str(path_of(part)) not in fetched.values():
                fetched[role] = str(path_of(part))
    try:
        if folder := actions.fetch_dataset(job, runtime, its_tokenizer):
            fetched["dataset"] = str(folder)
    except ClusterqError as error:
        if dataset:
            raise
        # Nobody asked for it by name, and the job may bring a file of its own.
        print_problem(
            "warning",
            f"The default data set was not fetched. {error.cause}",
            "Give the job another --dataset.",
        )
    if json_output:
        print_json(fetched)
    else:
        out.print("\n".join(f"{kind}: {folder}" for kind, folder in fetched.items()), soft_wrap=True)
