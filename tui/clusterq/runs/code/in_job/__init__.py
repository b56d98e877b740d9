"""What runs inside a job, from its copy. It needs only Bash, and the standard library of Python 3.6."""
