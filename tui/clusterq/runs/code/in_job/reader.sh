#!/bin/bash -p
# Stands on PATH for cat, jq and the like, in a job whose files changed while it waited. It becomes the real tool,
# which gets the frozen version of such a file.
here=${0%/*}
PATH=:$PATH:
while [[ $PATH == *":$here:"* ]]; do PATH=${PATH/":$here:"/:}; done
PATH=${PATH:1:-1}
if [[ ${CLUSTERQ_CODE_JOB-} == "${SLURM_JOB_ID-none}" ]]; then
    for word; do
        if [[ -f ${here%/*}/names/${word##*[/=]} ]]; then
            exec python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" run "${0##*/}" "$@"
        fi
    done
fi
exec "${0##*/}" "$@"
