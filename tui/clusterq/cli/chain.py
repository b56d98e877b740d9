"""`chain`."""

from rich.text import Text

from clusterq.cli.options import JobArgument, JsonFlag
from clusterq.cli.output import print_json, print_table, state_text


def chain(job: JobArgument, json_output: JsonFlag = False) -> None:
    """Show the chain that a job is in, and what each of its jobs waits for.

    Example: clusterq chain last
    """
    from clusterq.services.chains.overview import chain_of
    from clusterq.services.jobs import find_and_record
    from clusterq.views.chain import HEADINGS, cells_of

    jobs = chain_of(find_and_record(job)[0])
    if json_output:
        print_json({"jobs": [item.as_json() for item in jobs]})
        return
    rows: list[list[str | Text]] = []
    for item in jobs:
        stage, job_id, state, *rest = cells_of(item)
        rows.append([stage, job_id, state_text(state), *rest])
    print_table(HEADINGS, rows)
