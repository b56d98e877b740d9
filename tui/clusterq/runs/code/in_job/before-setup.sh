# shellcheck shell=bash disable=SC1091
# Sourced just before a plan's set-up. If a frozen file has changed, the rest of the script runs here instead,
# with the hooks and with a prepared version of the set-up.
clusterq_batch_script=${BASH_SOURCE[1]}
clusterq_text=$(! command -v python3 > /dev/null ||
    python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" setup "$clusterq_batch_script") || (($? != 3)) || exit 1
if [[ $clusterq_text ]]; then
    source "$CLUSTERQ_CODE/.clusterq/enter.sh"
    source "$CLUSTERQ_CODE/.clusterq/shell.sh"
    export CLUSTERQ_CODE_SETUP=1
    eval "$clusterq_text"
    exit
fi
