"""Ranks that never start or never join, beside the correct scripts that look like them."""

# A table reads best with one case on each line.
# ruff: noqa: E501
from pathlib import Path

import pytest

from clusterq.sbatch import slurm_variables
from clusterq.sbatch.counts import Counts
from clusterq.sbatch.script import Script
from clusterq.sbatch.source import parse_source
from sbatch.samples import findings
from support.cluster import slurm

PER_NODE = "-N2 --ntasks-per-node=1 --gpus-per-node=4"
PER_GPU = "-N2 --ntasks-per-node=4 --gpus-per-node=4"
ONE_NODE = "-N1 --gpus-per-node=4"
HOSTS = 'scontrol show hostnames "$SLURM_JOB_NODELIST"'
SIZE = "--nnodes=$SLURM_NNODES --nproc_per_node=gpu"
C10D = "--rdzv_backend=c10d --rdzv_endpoint=$head:29500"
STATIC = f"torchrun {SIZE} --master_addr=$head"
ACCELERATE = "accelerate launch --num_machines=$SLURM_NNODES --main_process_ip=$head"
ALL_GPUS = "--num_processes=$((SLURM_NNODES * 4))"
EACH_HOST = f"for host in $({HOSTS}); do srun -N1 -n1 -w $host"

FAULTS = [
    ("separate-worlds error", PER_NODE, f"srun torchrun --nproc_per_node=gpu {C10D} a.py"),
    ("separate-worlds error", PER_NODE, f"srun uv run torchrun --standalone {SIZE} a.py"),
    ("separate-worlds error", PER_NODE, f"[ -d /x ] && more=--label\nsrun $more torchrun --nproc_per_node=gpu {C10D} $SCRIPT"),
    ("separate-worlds warning", PER_NODE, "srun bash -c 'cd /w && torchrun --nproc_per_node=gpu a.py'"),
    ("separate-worlds warning", PER_NODE, "srun torchrun --nproc_per_node=gpu --master_addr=localhost --node_rank=0 a.py"),
    ("separate-worlds warning", "-N1 -n4 --gpus=4", "srun torchrun a.py"),
    ("separate-worlds warning", PER_NODE, "srun accelerate launch --multi_gpu a.py"),
    ("separate-worlds warning", PER_NODE, "srun deepspeed a.py"),
    ("separate-worlds warning", PER_NODE, "srun deepspeed --hostfile hosts a.py"),
    ("separate-worlds warning", PER_GPU, "srun mpirun python a.py"),
    ("world-size error", PER_NODE, f"srun -N1 -n1 torchrun {SIZE} {C10D} a.py"),
    ("world-size error", PER_NODE, f"n=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))\nsrun torchrun --nnodes=$n --nproc_per_node=gpu {C10D} a.py"),
    ("world-size warning", PER_GPU, f"srun torchrun --nnodes=$SLURM_NNODES {C10D} a.py"),
    ("world-size warning", PER_NODE, f"n=$(expr $SLURM_NNODES \\* 4)\nsrun torchrun {SIZE} --nproc_per_node=$n {C10D} a.py"),
    ("world-size warning", PER_GPU, "export WORLD_SIZE=$SLURM_NNODES\nsrun python a.py"),
    ("world-size warning", PER_GPU, "export WORLD_SIZE=$((SLURM_NTASKS * SLURM_NNODES))\nsrun python a.py"),
    ("world-size warning", PER_GPU, "srun python a.py trainer.num_nodes=1 trainer.devices=4"),
    ("hardcoded-node-count warning", ONE_NODE, f"torchrun --nnodes=2 --nproc_per_node=gpu {C10D} a.py"),
    ("idle-gpus warning", PER_NODE, f"srun torchrun --nnodes=$SLURM_NNODES {C10D} a.py"),
    ("idle-gpus warning", PER_NODE, f"srun torchrun {SIZE} --nproc_per_node=$SLURM_NTASKS_PER_NODE {C10D} a.py"),
    ("idle-gpus warning", PER_NODE, f"srun {ACCELERATE} --rdzv_backend=c10d --num_processes=4 a.py"),
    ("visible-devices warning", ONE_NODE, "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node=$SLURM_GPUS_ON_NODE a.py"),
    ("idle-nodes warning", PER_GPU, "srun hostname\npython a.py"),
    ("idle-nodes warning", PER_NODE, "vllm serve a/b --tensor-parallel-size 8"),
    ("idle-nodes warning", PER_NODE, "deepspeed --num_gpus=$SLURM_GPUS_ON_NODE a.py"),
    ("launcher-not-under-srun warning", PER_NODE, f"srun python prepare.py\ntorchrun {SIZE} {C10D} a.py"),
    ("launchers-in-turn error", PER_NODE, f"{EACH_HOST} torchrun {SIZE} {C10D} a.py; done"),
    ("launchers-in-turn error", PER_NODE, f"srun -N1 -n1 {STATIC} --node_rank=0 a.py\nsrun -N1 -n1 {STATIC} --node_rank=1 a.py"),
    ("launchers-in-turn warning", PER_NODE, "srun -N1 -n1 ray start --head &\npython a.py"),
    ("launchers-in-turn warning", PER_NODE, "srun -N1 -n1 ray start --head --block\npython a.py"),
    ("launcher-arguments error", ONE_NODE, "torchrun --nproc_per_node=gpu python a.py"),
    ("launcher-arguments warning", "-N1", "torchrun a.py --nproc_per_node=4"),
    ("node-rank error", PER_NODE, f"srun torchrun {SIZE} --rdzv_endpoint=$head:29500 a.py"),
    ("node-rank error", PER_NODE, f"srun {STATIC} --node_rank=0 a.py"),
    ("node-rank error", PER_NODE, f"srun bash -c '{STATIC} --node_rank=$SLURM_LOCALID a.py'"),
    ("node-rank error", PER_NODE, f"srun bash -c '{STATIC} --node_rank=$((SLURM_NODEID + 1)) a.py'"),
    ("node-rank error", PER_NODE, f"srun bash -c '{STATIC} --node_rank=${{NODE_RANK:-0}} a.py'"),
    ("separate-worlds warning", PER_NODE, f'{EACH_HOST} bash -c \'torchrun {SIZE} {C10D} a.py\' & done\nwait "$!"'),
    ("node-rank warning", PER_NODE, f'{EACH_HOST} bash -c \'{STATIC} --nnodes=$SLURM_JOB_NUM_NODES --node_rank=$SLURM_NODEID a.py\' & done\nwait "$!"'),
    ("node-rank warning", PER_NODE, f"srun {ACCELERATE} {ALL_GPUS} a.py"),
    ("node-rank warning", PER_NODE, "srun accelerate launch --config_file=fsdp.yaml a.py"),
    ("node-rank warning", PER_NODE, "cat > c.yaml <<END\nnum_machines: $SLURM_NNODES\nmachine_rank: 0\nmain_process_ip: $head\nEND\nsrun accelerate launch --config_file c.yaml a.py"),
    ("node-rank warning", PER_NODE, "export NODE_RANK=0\nsrun bash train.sh"),
    ("node-rank warning", PER_NODE, "srun python a.py --dist-url tcp://$head:1234 --rank 0"),
    ("rendezvous-address warning", PER_NODE, f"export MASTER_ADDR=$head\nsrun bash -c 'torchrun {SIZE} --node_rank=$SLURM_NODEID a.py'"),
    ("rendezvous-address warning", PER_NODE, f"srun {STATIC} --rdzv_backend=c10d a.py"),
    ("rendezvous-address warning", PER_NODE, f"head=10.1.2.3\nsrun torchrun {SIZE} {C10D} a.py"),
    ("rendezvous-address warning", PER_NODE, f"head=${{MASTER_ADDR:-localhost}}\nsrun torchrun {SIZE} {C10D} a.py"),
    ("rendezvous-address warning", PER_NODE, f"head=$({HOSTS} | tail -n 1)\nsrun bash -c '{STATIC} --node_rank=$SLURM_NODEID a.py'"),
    ("rendezvous-address warning", PER_GPU, "export MASTER_ADDR=$SLURM_SUBMIT_HOST\nsrun python a.py"),
    ("rendezvous-address warning", PER_GPU, "srun bash -c 'MASTER_ADDR=$(hostname -i) python a.py'"),
    ("rendezvous-address warning", PER_GPU, "srun python a.py --dist-url=tcp://127.0.0.1:1234"),
    ("rendezvous-port error", PER_NODE, f"srun bash -c 'torchrun {SIZE} --rdzv_endpoint=$head --node_rank=$SLURM_NODEID a.py'"),
    ("rendezvous-port warning", PER_NODE, f"srun bash -c 'torchrun {SIZE} {C10D} --rdzv_id=$RANDOM a.py'"),
    ("rendezvous-port warning", PER_NODE, f"srun {ACCELERATE} {ALL_GPUS} --rdzv_backend=c10d --main_process_port=0 a.py"),
    ("rendezvous-port warning", PER_GPU, "srun bash -c 'export MASTER_PORT=$(shuf -i 2000-3000 -n1); python a.py'"),
    ("host-list error", PER_NODE, f'names=$({HOSTS})\nhosts=("$names")\nsrun -N1 -n1 -w "${{hosts[0]}}" hostname'),
    ("host-list error", PER_NODE, f"names=$({HOSTS})\nhead=${{names[0]}}\nsrun torchrun {SIZE} {C10D} a.py"),
    ("host-list warning", PER_GPU, "export MASTER_ADDR=$SLURM_NODELIST\nsrun python a.py"),
    ("host-list warning", PER_GPU, "export MASTER_ADDR=$(echo $SLURM_NODELIST | cut -d, -f1)\nsrun python a.py"),
    ("host-list warning", PER_GPU, "export MASTER_ADDR=$(srun hostname)\nsrun python a.py"),
    ("host-list warning", PER_NODE, f'all=($({HOSTS}))\nhosts=($all)\nsrun -N1 -n1 -w "${{hosts[$i]}}" python a.py'),
    ("task-count warning", "-N2 -n1", "srun python a.py"),
    ("task-count warning", "-N2 -n8 --ntasks-per-node=1", "srun python a.py"),
    ("task-count warning", PER_NODE, "srun python a.py --strategy ddp --devices 4"),
    ("task-count warning", "-N1 -n1 --gpus=4", "python a.py trainer.devices=4"),
    ("task-count warning", "-N1 -n4 --gpus=4", "export WORLD_SIZE=$SLURM_NTASKS\npython a.py"),
    ("task-count warning", "-N2 --ntasks-per-node=16 --gpus-per-node=4", "export MASTER_ADDR=$head\nsrun python a.py"),
    ("empty-variable warning", "-N1 --gres=gpu:4", "torchrun --nproc_per_node=$SLURM_GPUS_PER_NODE a.py"),
    ("empty-variable warning", "-N1 -n1 --gpus-per-task=4", "torchrun --nproc_per_node=$SLURM_GPUS_PER_TASK a.py"),
    ("empty-variable warning", "-N2 --gres=gpu:4", "export WORLD_SIZE=$((SLURM_NTASKS * 4))\nsrun python a.py"),
    ("empty-variable warning", PER_NODE, f"srun bash -c '{STATIC} --node_rank=$SLURM_NODE_ID a.py'"),
    ("empty-variable warning", PER_NODE, f"srun torchrun {SIZE} --rdzv_backend=c10d --rdzv_endpoint=$MASTER_ADDR:1234 a.py"),
    ("empty-variable warning", PER_GPU, "export MASTER_ADDR=$SLURM_LAUNCH_NODE_IPADDR\nsrun python a.py"),
    ("not-a-number error", "-N1 --gpus-per-node=a100:4", "torchrun --nproc_per_node=$SLURM_GPUS_PER_NODE a.py"),
    ("not-a-program error", PER_GPU, "srun NCCL_DEBUG=INFO python a.py"),
    ("unexported-variable warning", PER_GPU, "MASTER_ADDR=$head\necho $MASTER_ADDR\nsrun python a.py"),
    ("unexported-variable warning", f"{PER_GPU} --export=NONE", "srun python a.py"),
    ("signal-lost warning", "-n1 --signal=SIGUSR1@90", "python a.py"),
    ("signal-lost warning", "-n1 --signal=USR1@90", 'trap save SIGUSR1\nsrun python a.py &\nwait "$!"'),
    ("signal-lost warning", "-n1 --signal=B:USR1@90", "srun python a.py"),
    ("signal-lost warning", "-n1 --signal=B:10@90", "trap save USR1\nsrun python a.py"),
    ("bound-gpus warning", "-N1 -n4 --gpus-per-task=1", "srun python a.py trainer.devices=4"),
    ("bound-gpus warning", PER_GPU, "srun --gpu-bind=single:1 train --distributed"),
    ("separate-worlds warning", PER_NODE, "export NNODES=$SLURM_NNODES MASTER_ADDR=$head\nsrun swift sft"),
    ("world-size warning", PER_GPU, "srun python a.py --world-size 4"),
    ("rendezvous-address warning", PER_GPU, "export NCCL_SOCKET_IFNAME=lo\nsrun python a.py"),
    ("hardcoded-node-count warning", "--gpus=4", f"torchrun --nnodes=2 --nproc_per_node=gpu {C10D} a.py"),
    ("conda-not-set-up warning", "-n1", "conda activate train\npython a.py"),
    ("world-size warning", PER_GPU, "export LOCAL_WORLD_SIZE=$SLURM_NTASKS\nsrun python a.py"),
    ("world-size warning", PER_GPU, "srun bash -c 'LOCAL_RANK=$SLURM_PROCID python a.py'"),
    ("world-size warning", PER_GPU, "srun bash -c 'RANK=$SLURM_NODEID python a.py'"),
    ("world-size warning", PER_NODE, "srun ray start --block &\nsrun -N1 -n1 python a.py trainer.nnodes=1"),
    ("idle-gpus warning", f"{PER_NODE} --exclusive", f"srun torchrun --nnodes=$SLURM_NNODES {C10D} a.py"),
    ("placeholder error", "-A PROJECT_ID", "true"),
    ("placeholder error", "-p partition_name", "true"),
    ("placeholder error", "-A [account]", "true"),
]  # fmt: skip

CORRECT = [
    (PER_NODE, f"srun torchrun {SIZE} {C10D} --rdzv_id=$RANDOM a.py"),
    (PER_NODE, f"srun torchrun --nnodes=1:$SLURM_NNODES --nproc_per_node=gpu {C10D} a.py"),
    (PER_NODE, f"srun torchrun --nnodes=$({HOSTS} | wc -l) --nproc_per_node=1 {C10D} a.py"),
    (PER_NODE, f"export PET_NNODES=$SLURM_NNODES PET_NPROC_PER_NODE=gpu\nsrun torchrun {C10D} a.py"),
    (PER_NODE, "srun torchrun $DISTRIBUTED_ARGS a.py"),
    (PER_NODE, "srun $SRUN_ARGS torchrun --standalone --nproc_per_node=gpu a.py"),
    (PER_NODE, "srun bash -c 'torchrun --standalone --nproc_per_node=gpu a.py --shard=$SLURM_NODEID'"),
    (PER_NODE, "srun -N1 -n1 torchrun --standalone --nproc_per_node=gpu a.py"),
    (PER_NODE, "srun python a.py\ntorchrun --standalone --nproc_per_node=gpu evaluate.py"),
    (PER_NODE, f"srun bash -c '{STATIC} --node_rank=$SLURM_PROCID a.py'"),
    (PER_NODE, f"srun bash -c 'if [ $SLURM_NODEID = 0 ]; then {STATIC} --node_rank=0 a.py; else {STATIC} --node_rank=1 a.py; fi'"),
    (PER_GPU, f"srun bash -c '[ $SLURM_LOCALID != 0 ] || {STATIC} --node_rank=$SLURM_NODEID a.py'"),
    (PER_GPU, f"srun --ntasks=$SLURM_NNODES --ntasks-per-node=1 torchrun {SIZE} {C10D} a.py"),
    (PER_NODE, f'i=0\n{EACH_HOST} {STATIC} --node_rank=$i a.py & i=$((i + 1)); done\nwait "$!"'),
    (PER_NODE, f'srun -N1 -n1 -r1 {STATIC} --node_rank=1 a.py &\n{STATIC} --node_rank=0 a.py'),
    (PER_NODE, f"all=($({HOSTS}))\nhosts=($all)\nhead=$(srun -N1 -n1 -w ${{hosts[0]}} hostname -i)\nsrun torchrun {SIZE} {C10D} a.py"),
    (PER_NODE, f'names=$({HOSTS})\nhosts=($names)\nsrun -N1 -n1 -w "${{hosts[1]}}" python a.py'),
    (PER_NODE, f"hosts=($({HOSTS}))\nhead=$hosts\nsrun torchrun {SIZE} {C10D} a.py"),
    (PER_NODE, f"head=$({HOSTS} | tail -n 1)\nsrun torchrun {SIZE} {C10D} a.py"),
    (PER_NODE, 'srun -w "$SLURM_JOB_NODELIST" python a.py'),
    (f"{PER_NODE} -w gpu[1-2]", f"head=gpu1\nsrun torchrun {SIZE} {C10D} a.py"),
    (PER_NODE, f"source cluster.env\nsrun torchrun {SIZE} --rdzv_backend=c10d --rdzv_endpoint=$MASTER_ADDR a.py"),
    (PER_NODE, f"srun --container-image=x bash -c 'torchrun {SIZE} --master_addr=$MASTER_ADDR --node_rank=$RANK a.py'"),
    (PER_NODE, f"srun {ACCELERATE} {ALL_GPUS} --rdzv_backend=c10d a.py"),
    (PER_NODE, "srun bash -c 'accelerate launch --config_file=node$SLURM_NODEID.yaml a.py'"),
    (PER_NODE, "srun bash -c 'deepspeed --no_ssh --hostfile=h --num_nodes=$SLURM_NNODES --node_rank=$SLURM_NODEID a.py'"),
    (PER_NODE, "export WORLD_SIZE=$((SLURM_NNODES * 4)) MASTER_ADDR=$head\nsrun python spawns.py --rank 8"),
    (PER_GPU, "export WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=$(hostname)\nsrun python a.py --strategy ddp --devices 4"),
    (PER_GPU, "srun bash -c 'MASTER_ADDR=$SLURM_LAUNCH_NODE_IPADDR python a.py'"),
    (PER_GPU, "NCCL_DEBUG=INFO srun env A=1 python a.py"),
    (PER_GPU, "mpirun python a.py"),
    (PER_GPU, "python prepare.py\nbash launch.sh"),
    (PER_NODE, "srun -N1 -n1 ray start --head --block &\npython a.py"),
    (f"{PER_GPU} --export=NONE", "unset SLURM_EXPORT_ENV\nsrun python a.py"),
    (ONE_NODE, "export MASTER_ADDR=localhost\npython a.py trainer.devices=4"),
    (ONE_NODE, "torchrun --nproc_per_node=${SLURM_GPUS:-4} a.py"),
    (ONE_NODE, "srun torchrun --nnodes=$SLURM_NNODES --nproc_per_node=gpu --master_addr=localhost a.py"),
    ("-N1 -n4 --gpus-per-task=1 --gpu-bind=none", "srun python a.py trainer.devices=4"),
    (PER_NODE, "export NNODES=$SLURM_NNODES MASTER_ADDR=$head\nsrun bash -c 'NODE_RANK=$SLURM_NODEID swift sft'"),
    ("-n1", 'eval "$(conda shell.bash hook)"\nconda activate train\npython a.py'),
    (PER_GPU, "srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID python a.py'"),
    (PER_NODE, "srun ray start --block &\nsrun -N1 -n1 python a.py trainer.nnodes=$SLURM_NNODES"),
    (f"{PER_NODE} --exclusive", f"srun torchrun --nnodes=$SLURM_NNODES --nproc_per_node=8 {C10D} a.py"),
    ("-N1 -n8", "python a.py --workers $SLURM_NTASKS"),
    ("-n1 --signal=USR1@90", "srun python a.py"),
    ("-n1 --signal=B:TERM@90", "exec python a.py"),
    ("-n1 --signal=B:USR1@90", "trap 'kill -USR1 $pid' USR1\npython a.py & pid=$!\nwait $pid"),
    ("-p GPU-shared -A project_2001234 -q QOS_LONG -w n[1-2] -C [a|b]", "true"),
]  # fmt: skip


def raised(directives, body):
    text = f"#!/bin/bash\n#SBATCH {directives}\nset -e\nexport head=$({HOSTS} | head -n 1)\n{body}\n"
    return [f"{found.rule} {found.severity}" for found in findings(text) if found.severity != "note"]


@pytest.mark.parametrize(("expected", "directives", "body"), FAULTS)
def test_a_fault_is_found_and_nothing_else(expected, directives, body):
    assert raised(directives, body) == [expected]


@pytest.mark.parametrize(("directives", "body"), CORRECT)
def test_a_correct_script_raises_no_alarm(directives, body):
    assert raised(directives, body) == []


def test_torchrun_has_the_defaults_that_the_rules_assume(monkeypatch):
    from torch.distributed import run

    monkeypatch.setenv("MASTER_ADDR", "head")
    bare = run.parse_args(["a.py"])
    assert run.parse_min_max_nnodes(bare.nnodes) == (1, 1)
    assert (bare.nproc_per_node, bare.node_rank) == ("1", 0)
    assert (bare.rdzv_backend, bare.master_addr) == ("static", "127.0.0.1")
    assert not run.get_rdzv_endpoint(run.parse_args(["--rdzv_backend=c10d", "--master_addr=head", "a.py"]))
    monkeypatch.setenv("PET_NNODES", "2")
    assert run.parse_args(["a.py"]).nnodes == "2"


@pytest.mark.parametrize(
    ("directives", "step"),
    [
        ("-N2 --gres=gpu:2", ""),
        ("-N2 --ntasks-per-node=2 --gpus-per-node=2 -c2", ""),
        ("-N2 -n4 --gpus-per-task=1", "-N2 -n4"),
        ("-N2 --ntasks-per-node=2", "-N1 -n1"),
        ("-N2 -n1", ""),
    ],
)
def test_the_numbers_are_those_that_slurm_gives(sandbox, directives, step):
    names = [*slurm_variables.NODE_COUNT, *slurm_variables.TASK_COUNT, *slurm_variables.FROM_OPTION]
    names += [*slurm_variables.STEP_ONLY, *slurm_variables.PER_TASK[:3], "SLURM_GPUS_ON_NODE"]
    words = [f'"${name}"' for name in names] + ["$((SLURM_NODEID * 2 + ${SLURM_NNODES}))"]
    show = f"printf %s, {' '.join(words)}"
    text = f"#!/bin/bash\n#SBATCH {directives}\n{show} > batch\nsrun {step} bash -c '{show} > task-$SLURM_PROCID'\n"
    Path("job.sh").write_text(text)
    slurm("sbatch", "--wait", "job.sh")

    script = Script(parse_source(text.encode()))
    counts = Counts(script)
    in_batch, in_task = (command for command in script.trace.commands if command.name == "printf")
    assert counts.tasks(in_task.step) == len(list(Path().glob("task-*")))
    last = counts.last_task(in_task.step)
    for command, file in ((in_batch, "batch"), (in_task, f"task-{last.rank}")):
        printed = dict(zip([*names, "sum"], Path(file).read_text().split(","), strict=False))
        numbers = {
            name: counts.number(word, last) for name, word in zip(printed, command.arguments[1:], strict=True)
        }
        known = {name: str(number) for name, number in numbers.items() if number is not None}
        assert {"SLURM_NNODES", "SLURM_PROCID", "sum"} <= known.keys()
        assert known.items() <= printed.items()
        request = command.step.request if command.step else None
        assert not any(
            printed[name] for name in names if slurm_variables.why_missing(name, script.request, request)
        )
