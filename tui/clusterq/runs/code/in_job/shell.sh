# shellcheck shell=bash
# Sourced before a shell of the job's own, or another program without a hook, once ask.py has compared the files.
export CLUSTERQ_CODE_SHELL=1
if [[ -d ${CLUSTERQ_CODE%/*}/edited/bin ]]; then
    # A prepared redirection puts this value before an absolute path, which it leaves as it is.
    export CLUSTERQ_CODE_EDITED=/.
    export PATH=${CLUSTERQ_CODE%/*}/edited/bin:$PATH
fi
