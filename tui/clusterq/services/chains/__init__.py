"""Jobs that come after others: `--after`, and plans with stages. Slurm does all the waiting."""
