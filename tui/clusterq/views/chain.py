"""A chain's jobs, one row each."""

from clusterq.services.chains.overview import ChainJob

HEADINGS = ("STAGE", "JOB", "STATE", "AFTER", "NOW")


def cells_of(item: ChainJob) -> list[str]:
    standing = item.standing
    return [standing.name, standing.job_id, item.state, ", ".join(item.after) or "-", in_a_word(item)]


def in_a_word(item: ChainJob) -> str:
    """Say what the job waits for or, if nothing, what it writes."""
    speaker = item.standing.speaker
    if item.waits_for:
        return f"waits for {'; '.join(item.waits_for)}"
    if speaker and speaker.job.state == "PENDING":
        place = "back in the queue" if speaker.job.restarts else "in the queue"
        return f"{place} ({speaker.job.reason})" if speaker.job.reason else place
    if speaker and speaker.run and item.standing.is_stuck:
        return f"to go on: clusterq resubmit {item.standing.to_resubmit}"
    if item.output:
        return f"{'wrote' if item.standing.is_done else 'writes'} {item.output}"
    return ""
