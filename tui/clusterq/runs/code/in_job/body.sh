# shellcheck shell=bash disable=SC1091
# Sourced just before a plan's own shell. If that uses PYTHONPATH, or sources a frozen script that has changed,
# a prepared version of it runs here instead.
source "${BASH_SOURCE[0]%/*}/enter.sh"
export CLUSTERQ_CODE_SHELL=1
clusterq_text=$(python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" body "$0" 2> /dev/null) || clusterq_text=
if [[ $clusterq_text ]]; then
    eval "$clusterq_text"
    exit
fi
