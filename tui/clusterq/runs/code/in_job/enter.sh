# shellcheck shell=bash disable=SC1091,SC2016
# Sourced by the shell that starts the user's programs. From here on, Python and Bash read the frozen code.
export CLUSTERQ_CODE=${BASH_SOURCE[0]%/.clusterq/*} CLUSTERQ_CODE_JOB=$SLURM_JOB_ID
export PYTHONPATH=$CLUSTERQ_CODE/.clusterq${PYTHONPATH:+:$PYTHONPATH}
[[ ${BASH_ENV-} == *CLUSTERQ_* ]] || export CLUSTERQ_CODE_BASH_ENV=${BASH_ENV-}
# Bash expands this value, so the path itself cannot stand in it.
export BASH_ENV='$CLUSTERQ_CODE/.clusterq/bash-env.sh'
