"""A comparison's table, plots and diff, which the command and the app both show."""
