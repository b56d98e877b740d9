# shellcheck shell=bash
# Prints the frozen version of the script $1, or else $1. The folders C and c are the kinds of index.py.
tools=$CLUSTERQ_CODE/.clusterq
real=$(realpath -m -- "$(dirname -- "$1")")/${1##*/}
started=${CLUSTERQ_CODE%/*}/started/$CLUSTERQ_CODE_JOB.${SLURM_RESTART_COUNT:-0}
while IFS= read -r -d '' name && IFS= read -r -d '' root; do
    root=$(realpath -m -- "$root")
    [[ $real == "$root"/* ]] || continue
    path=$name/${real#"$root"/}
    if [[ -f $tools/scripts/C/$path ]]; then
        printf '%s' "$tools/scripts/C/$path"
        exit
    fi
    # The job itself may have written an untracked script, since it started.
    if [[ -f $tools/scripts/c/$path && (! -e $real || $started -nt $real) ]]; then
        printf '%s' "$tools/scripts/c/$path"
        exit
    fi
done < "$tools/roots"
[[ -e ${CLUSTERQ_CODE%/*}/edited/names/${1##*/} ]] || { printf '%s' "$1" && exit; }
exec python3 -I -S "$tools/ask.py" input "$1"
