# shellcheck shell=bash
# Sourced by the batch shell of a job that does its own launching. It starts this node's agent, and puts the srun
# beside this file first on PATH, so that the job's steps start the other nodes' agents.
# shellcheck disable=SC1091
source "${BASH_SOURCE[0]%/*}/stacks.sh"
# The submit leaves this file if the script would take the hook for a PYTHONPATH of its own.
[[ ! ${PYTHONPATH-} && -e ${BASH_SOURCE[0]%/payload/*}/own-python-path ]] ||
    export PYTHONPATH=${BASH_SOURCE[0]%/shell/*}/hook${PYTHONPATH:+:$PYTHONPATH}
(set -m; python3 -I -S -B "${BASH_SOURCE[0]%/shell/*}" "${BASH_SOURCE[0]%/payload/*}" $$ &) < /dev/null &> /dev/null || true
if ((${SLURM_JOB_NUM_NODES:-1} > 1)) && chmod +x "${BASH_SOURCE[0]%/*}"/{bin/srun,task-prolog} 2> /dev/null; then
    export CLUSTERQ_AGENT_JOB=$SLURM_JOB_ID CLUSTERQ_AGENT_NODE=$SLURMD_NODENAME
    # Otherwise the shell would miss srun if the run directory were deleted.
    shopt -s checkhash
    export PATH=${BASH_SOURCE[0]%/*}/bin:$PATH
fi
