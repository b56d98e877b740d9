"""Submitting a user's own script again, whether clusterq or plain sbatch submitted it."""
