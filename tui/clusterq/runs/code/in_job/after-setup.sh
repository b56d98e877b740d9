# shellcheck shell=bash
# Takes out the hooks that the set-up was given. This shell's PYTHONPATH would hide that of an image.
if [[ ${CLUSTERQ_CODE_SETUP-} ]]; then
    PYTHONPATH=:${PYTHONPATH-}:
    while [[ $PYTHONPATH == *":$CLUSTERQ_CODE/.clusterq:"* ]]; do
        PYTHONPATH=${PYTHONPATH/":$CLUSTERQ_CODE/.clusterq:"/:}
    done
    PYTHONPATH=${PYTHONPATH#:}
    PYTHONPATH=${PYTHONPATH%:}
    [[ $PYTHONPATH ]] || unset PYTHONPATH
    if [[ ${BASH_ENV-} == *CLUSTERQ_* ]]; then
        unset BASH_ENV
        [[ ! ${CLUSTERQ_CODE_BASH_ENV-} ]] || export BASH_ENV=$CLUSTERQ_CODE_BASH_ENV
    fi
    unset CLUSTERQ_CODE_SETUP
fi
