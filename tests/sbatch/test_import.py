import pytest

from clusterq.base.errors import BadInput
from clusterq.plan.profile import Profile
from clusterq.preflight.wording import check_placeholders
from clusterq.workloads.draft import make_draft
from sbatch.samples import HEADER, SAMPLES, imported

LAUNCH = "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 2 --rdzv_backend c10d train.py"


def sample(name):
    return (SAMPLES / f"{name}.sbatch").read_text()


def test_a_modelopt_script_becomes_a_quantization():
    values, remarks = imported(sample("quantize"))
    assert values["quantize"] == {
        "model": "Qwen/Qwen3-32B",
        "export_dir": "/scratch/qwen-nvfp4",
        "recipe": "general/ptq/nvfp4_default-kv_fp8_cast",
        "calib_size": 256,
    }
    assert values["runtime"] == {
        "image": "{image_file}",
        "modelopt_source": "/opt/src/Model-Optimizer",
        "cache": "/scratch/hub",
        "mounts": ["/datasets:/datasets:ro"],
        "env": {"NCCL_DEBUG": "WARN", "TOKENIZERS_PARALLELISM": "false"},
    }
    assert "line 29: This install is left out" in remarks
    unfilled = check_placeholders(make_draft(values, Profile(), None).plan)
    assert [found.message.split()[0] for found in unfilled] == ["resources.account", "runtime.image"]


def test_a_flag_that_the_payload_lacks_keeps_the_script():
    values, remarks = imported(sample("quantize").replace("--use_fsdp2", "--sparsity_fmt sparsegpt"))
    assert "--sparsity_fmt sparsegpt" in values["body"]
    assert "--sparsity_fmt" in remarks


def test_ranks_started_by_srun_in_a_container():
    values, _ = imported(sample("finetune"))
    assert values["command"] == ["python", "tune.py", "--epochs", "3", "--note", "two words"]
    assert values["launch"] == {"workdir": "/projects/tune", "launcher": "srun"}
    assert values["runtime"]["image"] == "/projects/tune/images/torch.sqsh"
    assert values["runtime"]["mounts"] == ["/projects/tune:/projects/tune"]
    assert "setup" not in values["runtime"]
    assert "--gpus" not in make_draft(values, Profile(), None).script.partition("\n\n")[0]


@pytest.mark.parametrize(
    ("launch", "is_lifted"),
    [
        (f"{LAUNCH} --data /data", False),
        (LAUNCH.replace("train.py", "/app/train.py --epochs 3"), True),
        ("srun /opt/bin/python train.py", False),
        ("srun python -u /app/train.py", True),
    ],
)
def test_a_program_in_the_images_own_folder_still_starts_there(launch, is_lifted):
    header = HEADER if "torchrun" in launch else HEADER.replace("ntasks-per-node=1", "ntasks-per-node=2")
    values, _ = imported(header + launch.replace("srun", "srun --container-image=x.sqsh"))
    assert ("image" in values.get("runtime", {})) == is_lifted
    assert ("--container-image=x.sqsh" in values["launch"].get("srun_flags", [])) != is_lifted


@pytest.mark.parametrize("name", ["generated_launcher", "many_tasks"])
def test_a_body_that_cannot_be_lifted_stays_as_it_is(name):
    values, remarks = imported(sample(name))
    assert values["body"] == sample(name).partition("\n\n")[2]
    assert values["body"] in make_draft(values, Profile(), None).script
    assert "The body is kept" in remarks


def test_a_plain_apptainer_becomes_the_image_and_any_other_stays():
    launch = LAUNCH.replace("srun", "srun apptainer exec --nv -B /a:/b,/c --bind=/d /images/t.sif")
    values, _ = imported(f"{HEADER}{launch}\n")
    assert values["runtime"] == {"image": "/images/t.sif", "mounts": ["/a:/b", "/c", "/d"]}
    assert values["command"] == ["train.py"]
    assert "--cleanenv" in imported(HEADER + launch.replace("--nv", "--nv --cleanenv"))[0]["body"]


def test_gpus_counted_for_the_whole_job_keep_the_body():
    values, remarks = imported("#!/bin/bash\n#SBATCH -N1 -n1 -G1\nsrun python train.py\n")
    assert values["body"] == "srun python train.py\n"
    assert "--gpus=1" in remarks


def test_a_script_that_reads_its_job_name_keeps_it():
    assert imported(f"{HEADER}mkdir $SLURM_JOB_NAME\n{LAUNCH}")[0]["name"] == "job.sh"
    assert "name" not in imported(HEADER + LAUNCH)[0]


def test_words_arrive_as_the_shell_would_pass_them():
    values, _ = imported(HEADER + LAUNCH + r""" $'a\n\\' 'b\\' "c\"\$" d\ e""")
    assert values["command"][1:] == ["a\n\\", "b\\\\", 'c"$', "d e"]


def test_modules_environment_and_variables_are_lifted():
    lines = 'module load gcc cuda\nsource ~/envs/a/bin/activate\nexport A=1 B="x y"\nLR=3e-4\nexport C=$SLURM_JOB_ID'
    values, _ = imported(f"{HEADER}{lines}\n{LAUNCH} --lr $LR\n")
    assert values["command"] == ["train.py", "--lr", "3e-4"]
    assert values["runtime"] == {
        "modules": ["gcc", "cuda"],
        "venv": "~/envs/a",
        "env": {"A": "1", "B": "x y"},
        "setup": "set +e +o pipefail\nexport C=$SLURM_JOB_ID\nset -eo pipefail\n",
    }


@pytest.mark.parametrize(
    "lines",
    [
        "module purge\nmodule load cuda",
        "source site.sh\nexport A=1",
        "cd sub\nsource venv/bin/activate",
        "monitor &",
    ],
)
def test_lines_whose_order_matters_stay_in_order(lines):
    runtime = imported(f"{HEADER}{lines}\n{LAUNCH}\n")[0]["runtime"]
    assert list(runtime) == ["setup"]
    assert f"\n{lines}\n" in runtime["setup"]


@pytest.mark.parametrize(
    "body",
    [
        f"{LAUNCH} --out run-$SLURM_JOB_ID",
        f"{LAUNCH} data/*.json",
        f"{LAUNCH} {{a,b}}",
        f'{LAUNCH} "$@"',
        f"{LAUNCH} > log",
        f"{LAUNCH}\npython evaluate.py",
        f"for seed in 1 2; do {LAUNCH}; done",
        f"LR=1\nif [ -f big ]; then LR=2; fi\n{LAUNCH} $LR",
        f"LR=1\n((LR++))\n{LAUNCH} $LR",
        f"LR=1\nsource overrides.sh\n{LAUNCH} $LR",
        f"trap 'echo bye' USR1\n{LAUNCH}",
        f"main() {{ prepare; {LAUNCH}; }}\nmain",
        f'eval "prepare; {LAUNCH}"',
        f"srun bash -c 'cd /work; {LAUNCH[5:]}'",
        "PYTHONPATH=/a srun bash -c 'python $PYTHONPATH/x.py $SLURM_PROCID'",
        LAUNCH.replace("--rdzv_backend", "--max_restarts 3 --rdzv_backend"),
        "srun torchrun --standalone --nproc_per_node 2 train.py",
        LAUNCH.replace("torchrun", "$TORCHRUN"),
        "srun --ntasks-per-node 2 $PYTHON train.py",
        "srun accelerate launch train.py",
        LAUNCH.replace("srun", "srun --kill-on-bad-exit=0"),
        f"export MASTER_PORT=12345\n{LAUNCH} --port $MASTER_PORT",
        "srun python spawns_two_ranks.py",
        "python train.py",
    ],
)
def test_in_doubt_the_body_is_kept(body):
    assert imported(f"{HEADER}{body}\n")[0]["body"] == f"{body}\n"


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("--gres=gpu:v100:4", {"gpus_per_node": 4, "gpu_type": "v100", "gpu_request": "gres"}),
        ("--gres=gpu:2,nvme:100", {"gpu_request": "none", "directives": ["--gres=gpu:2,nvme:100"]}),
        ("-n 8 --tasks-per-node 4", {"nodes": 2, "ntasks_per_node": 4}),
        ("-N 2-4", {"nodes": 2, "directives": ["--nodes=2-4"]}),
        ("--mail-type=BEGIN --mail-type=END", {"mail_type": "BEGIN,END"}),
        (
            "--module=gpu --exclusive=user --requeue",
            {"directives": ["--module=gpu", "--exclusive=user", "--requeue"]},
        ),
        ("-A <your account> -p { name }", {"account": "<your_account>", "partition": "{name}"}),
        ("--time={limit}", {"directives": ["--time={limit}"]}),
    ],
)
def test_directives(directives, expected):
    assert expected.items() <= imported(f"#!/bin/bash\n#SBATCH {directives}\ntrue\n")[0]["resources"].items()


def test_a_setting_that_is_named_like_a_secret_is_kept():
    values, _ = imported(
        f"{HEADER}export METRIC_KEY=eval_accuracy\n{LAUNCH} --pad_token reserved_special_token_0\n"
    )
    assert values["runtime"]["env"] == {"METRIC_KEY": "eval_accuracy"}
    assert values["command"][-1] == "reserved_special_token_0"


def test_a_token_stays_out_of_the_plan():
    token = "hf_" + "aB3" * 12
    values, remarks = imported(f"{HEADER}export HF_TOKEN={token}\nlogin --token {token}\n{LAUNCH}\n")
    assert token not in f"{values}{remarks}"
    assert values["runtime"]["pass_env"] == ["HF_TOKEN"]
    assert "line 3: The value of HF_TOKEN" in remarks
    assert "line 4: A token" in remarks


def test_a_windows_file_gives_the_same_plan_and_names_the_cause():
    values, remarks = imported(sample("generated_launcher").replace("\n", "\r\n").encode("utf-8-sig"))
    assert values == imported(sample("generated_launcher"))[0]
    assert "CRLF" in remarks
    assert "BOM" in remarks


def test_a_heterogeneous_job_is_refused():
    with pytest.raises(BadInput, match="heterogeneous"):
        imported(f"{HEADER}#SBATCH hetjob\n#SBATCH -N 1\ntrue\n")
