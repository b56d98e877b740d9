"""From a plan with a sweep to the plain plan of each of its runs."""
