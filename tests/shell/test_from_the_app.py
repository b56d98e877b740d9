"""The app's key for a shell, in a real terminal, which the app lends and takes back."""

from support.cluster import job_field, log_of, submit_shell, wait_until
from support.terminal import in_terminal


def test_the_app_comes_back_from_a_jobs_shell_and_from_an_allocation(sandbox, tmp_path):
    job = submit_shell("sleep 600", "-N2", f"--env=HOME={tmp_path}")
    wait_until(lambda: log_of(job).count("clusterq: rank") == 2)
    with in_terminal(env={"HOME": str(tmp_path)}) as terminal:
        terminal.sees("! shell")
        terminal.type("!")
        terminal.sees("node 1")
        terminal.type("h100-2\r")
        terminal.sees(rf"\[job {job['job_id']} on h100-2\]")
        terminal.type("exit\n")
        terminal.sees("My jobs")

        terminal.type("1")
        terminal.sees("h100 nodes in gpu")
        terminal.type("!")
        terminal.sees("No GPU")
        terminal.type("\r")
        terminal.sees("1 hour")
        terminal.type("20m\r")
        allocation = terminal.sees(r"\[job (\d+) on h100-\d\]")[1]
        assert job_field(allocation, "TimeLimit") == "20:00"
        terminal.type("exit\n")
        terminal.sees("Partitions")
        assert job_field(allocation, "State") in ("COMPLETING", "CANCELLED")
        terminal.type("q")
        assert terminal.status() == 0
    assert job_field(job["job_id"], "State") == "RUNNING"
