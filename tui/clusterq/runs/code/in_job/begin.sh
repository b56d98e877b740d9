# shellcheck shell=bash
# Sourced by the batch shell. It notes when this attempt began: what changes later, the job may have written.
export CLUSTERQ_CODE=${BASH_SOURCE[0]%/.clusterq/*} CLUSTERQ_CODE_JOB=$SLURM_JOB_ID
clusterq_stamp=${CLUSTERQ_CODE%/*}/started/$SLURM_JOB_ID
{
    mkdir -p "${clusterq_stamp%/*}" && : > "$clusterq_stamp.${SLURM_RESTART_COUNT:-0}"
    [[ -e $clusterq_stamp.first ]] || : > "$clusterq_stamp.first"
} 2> /dev/null || true
