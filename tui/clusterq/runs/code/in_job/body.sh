# shellcheck shell=bash disable=SC1091
# Sourced just before a plan's own shell. If that uses PYTHONPATH, or may read a frozen file that has changed,
# a prepared version of it runs here instead.
source "${BASH_SOURCE[0]%/*}/enter.sh"
clusterq_text=$(! command -v python3 > /dev/null ||
    python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" body "${clusterq_batch_script:-${BASH_SOURCE[1]}}") || (($? != 3)) || exit 1
source "$CLUSTERQ_CODE/.clusterq/shell.sh"
if [[ $clusterq_text ]]; then
    eval "$clusterq_text"
    exit
fi
