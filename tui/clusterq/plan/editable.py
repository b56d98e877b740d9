"""The keys of a plan that Slurm can change while the job waits."""

_RESOURCES = """
time partition qos account nodes gpus_per_node gpu_type gpus cpus_per_task mem dependency
constraint exclude nodelist reservation
""".split()
EDITABLE = (*(f"resources.{name}" for name in _RESOURCES), "after")
