"""What starts accelerate, DeepSpeed or Ray on each node. It needs only Python 3.8 and the launcher's own package."""
