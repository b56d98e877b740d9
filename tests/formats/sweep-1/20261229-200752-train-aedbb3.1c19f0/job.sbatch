#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32000M
#SBATCH --time=04:00:00
#SBATCH --array=0-1
#SBATCH --output=clusterq-%A_%a.log
#SBATCH --open-mode=append

# Written by clusterq. Task N is the run in FOLDER.N: sbatch [options] job.sbatch FOLDER
clusterq_run=$1.$SLURM_ARRAY_TASK_ID
# A run takes its copy of the payload when it starts, since an image sees no other folder than the run's.
if [[ -d $1/payload && ! -d $clusterq_run/payload ]]; then
    cp -rT "$1/payload" "$clusterq_run/.payload" &&
        mv "$clusterq_run/.payload" "$clusterq_run/payload"
fi
# The id of an array's last task would name the whole array.
# shellcheck disable=SC2034
clusterq_task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
# shellcheck disable=SC1091
source "$clusterq_run/job.sbatch" "$clusterq_run"
