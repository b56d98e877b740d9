# shellcheck shell=bash disable=SC1090,SC1091,SC2016
# BASH_ENV names this file, so every Bash of the job reads it before its script. If that script is frozen, another
# Bash takes over, which runs the frozen text under the script's own name. Nothing shows in a trace by `bash -x`.
{
    clusterq_script=
    if [[ ${CLUSTERQ_CODE_JOB-} == "${SLURM_JOB_ID-none}" ]]; then
        export CLUSTERQ_CODE_SHELL=1
        [[ $- == *[cs]* ]] || clusterq_script=$(bash -p "$CLUSTERQ_CODE/.clusterq/find-script.sh" "$0")
        [[ $clusterq_script != "$0" ]] || clusterq_script=
    fi
    [[ $clusterq_script || ! -r ${CLUSTERQ_CODE_BASH_ENV-} ]] || source "$CLUSTERQ_CODE_BASH_ENV"

    # The batch shell of a script that was submitted unchanged. A site's sbatch may be a shell script too.
    if [[ ${CLUSTERQ_CODE_JOB-} == waiting && $(cat "/proc/$PPID/comm") == slurmstepd ]]; then
        clusterq_errors=3 source "$CLUSTERQ_CODE/.clusterq/begin.sh"
        source "$CLUSTERQ_CODE/.clusterq/enter.sh"
        # The script may hold a secret, so a prepared version of it is handed on without a name.
        clusterq_text=$(! command -v python3 > /dev/null ||
            python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" script "$0" 2>&3) || (($? != 3)) || exit 1
        source "$CLUSTERQ_CODE/.clusterq/shell.sh"
        if [[ $clusterq_text ]]; then
            exec {clusterq_descriptor}<<< "$clusterq_text"
            clusterq_script=/dev/fd/$clusterq_descriptor
        fi
    fi
    clusterq_switches=(-"${-//[^aefuvxCET]/}B")
    [[ ! -o pipefail ]] || clusterq_switches+=(-o pipefail)
    [[ $clusterq_script ]]
} 3>&2 2> /dev/null &&
    exec "$BASH" "${clusterq_switches[@]}" -c \
        '{ clusterq_main=${0##*/} clusterq_text=$(< "$1"); shift; } 2> /dev/null; eval "$clusterq_text"' \
        "$0" "$clusterq_script" "$@"
{ unset clusterq_script clusterq_switches; } 2> /dev/null
