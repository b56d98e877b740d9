# shellcheck shell=bash disable=SC1091
# Sourced by a task's shell, whose "$@" is the command. That may have to change for a program that has no hook.
source "${BASH_SOURCE[0]%/*}/enter.sh"
clusterq_words=()
while IFS= read -r -d '' clusterq_word; do
    clusterq_words+=("$clusterq_word")
done < <(! command -v python3 > /dev/null ||
    python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" command "$@" || (($? != 3)) || printf 'failed\0')
[[ ${clusterq_words[0]-} != failed ]] || exit 1
[[ ${clusterq_words[0]-} == python ]] || source "$CLUSTERQ_CODE/.clusterq/shell.sh"
((${#clusterq_words[@]} < 2)) || set -- "${clusterq_words[@]:1}"
