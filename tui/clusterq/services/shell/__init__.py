"""A shell or a command inside a running job, or in an allocation that is made for it."""
