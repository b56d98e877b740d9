# shellcheck shell=bash disable=SC1091,SC2016
# Sourced by the shell that starts the user's programs. From here on, Python and Bash read the frozen code.
export CLUSTERQ_CODE=${BASH_SOURCE[0]%/.clusterq/*} CLUSTERQ_CODE_JOB=$SLURM_JOB_ID
[[ -e ${CLUSTERQ_CODE%/*}/own-python-path ]] || export PYTHONPATH=$CLUSTERQ_CODE/.clusterq${PYTHONPATH:+:$PYTHONPATH}
if [[ ${BASH_ENV-} == *CLUSTERQ_* ]]; then
    unset BASH_ENV
    [[ ! ${CLUSTERQ_CODE_BASH_ENV-} ]] || export BASH_ENV=$CLUSTERQ_CODE_BASH_ENV
fi
# Bash gets its hook only if there is a script for it to find.
if [[ -d $CLUSTERQ_CODE/.clusterq/scripts ]]; then
    # Bash expands this value, so the path itself cannot stand in it.
    export CLUSTERQ_CODE_BASH_ENV=${BASH_ENV-} BASH_ENV='$CLUSTERQ_CODE/.clusterq/bash-env.sh'
fi
