# shellcheck shell=bash
# Prints the absolute path from which `< $1` is to read.
[[ $1 == /* ]] || set -- "$PWD/$1"
[[ -f ${CLUSTERQ_CODE%/*}/edited/names/${1##*/} ]] || { printf '%s' "$1" && exit; }
exec python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" input "$1"
