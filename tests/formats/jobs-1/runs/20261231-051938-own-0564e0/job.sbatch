#!/bin/bash
#SBATCH -J own
#SBATCH --array=0-1
#SBATCH -t 5
srun python train.py good
exit $SLURM_ARRAY_TASK_ID
