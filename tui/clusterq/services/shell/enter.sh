# shellcheck shell=bash disable=SC2016,SC2153
# Runs on the node, inside the job's container if it has one. It takes on the job's variables, and then becomes the
# command that it was given, or the user's shell. An image may have nothing but bash.

# These describe this one task. An srun would take them for its options, and a trainer for its world.
unset SLURM_{NTASKS,NPROCS,NTASKS_PER_NODE,TASKS_PER_NODE,DISTRIBUTION,MPI_TYPE,EXPORT_ENV,DISABLE_STATUS} \
    SLURM_{GPUS,UNBUFFEREDIO,WORKING_DIR} "${!SLURM_CPU_BIND@}" "${!SLURM_PTY_@}" CLUSTERQ_ENTER
# Apptainer sets these to show its own prompt.
unset PS1 PROMPT_COMMAND
for clusterq_name in "${!CLUSTERQ_JOB_ENV_@}"; do
    export "${clusterq_name#CLUSTERQ_JOB_ENV_}=${!clusterq_name}" 2> /dev/null
    unset "$clusterq_name"
done
if ! cd -- "$CLUSTERQ_FOLDER" 2> /dev/null; then
    echo "clusterq: the job's folder $CLUSTERQ_FOLDER is not there" >&2
    # A command must not act on another folder's files.
    [[ -t 0 && $# == 0 ]] || exit 1
    cd || true
fi
clusterq_shell=$CLUSTERQ_SHELL clusterq_prompt=$CLUSTERQ_PROMPT
unset CLUSTERQ_{FOLDER,SHELL,PROMPT}

if (($#)); then
    exec -- "$@"
elif [[ ! -t 0 ]]; then
    exec "$BASH"
fi

# The user's start-up file brings their aliases and prompt. But it may also activate conda's base, load modules or
# change folder, so the job's values are put back after it. This text is read by bash and by zsh.
before='clusterq_variables=$(export -p) clusterq_path=$PATH clusterq_folder=$PWD'
after='
PS1=${PS1#"${CONDA_PROMPT_MODIFIER-}"}
PS1=${PS1#"${VIRTUAL_ENV_PROMPT-}"}
clusterq_ps1=$PS1 clusterq_rest=$PATH:
unset CONDA_PREFIX CONDA_DEFAULT_ENV CONDA_PROMPT_MODIFIER CONDA_SHLVL VIRTUAL_ENV VIRTUAL_ENV_PROMPT \
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE LD_LIBRARY_PATH LD_PRELOAD CUDA_HOME \
    CUDA_VISIBLE_DEVICES HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE LOADEDMODULES _LMFILES_
eval "$clusterq_variables" 2> /dev/null
PATH=$clusterq_path
# What the file added to PATH comes last, since its prompt may need it.
while [[ -n $clusterq_rest ]]; do
    clusterq_entry=${clusterq_rest%%:*} clusterq_rest=${clusterq_rest#*:}
    [[ -z $clusterq_entry || :$PATH: == *":$clusterq_entry:"* ]] || PATH=$PATH:$clusterq_entry
done
builtin cd -- "$clusterq_folder"
PS1="'$clusterq_prompt' $clusterq_ps1"
unset clusterq_{variables,path,folder,ps1,rest,entry}'

if [[ $clusterq_shell == */zsh && -x $clusterq_shell ]] && start=$(mktemp -d); then
    # zsh has no option for a start-up file, but looks for two in ZDOTDIR.
    printf 'ZDOTDIR=%q\n' "${ZDOTDIR:-$HOME}" > "$start/.zshenv"
    printf '%s\n' "$before" '[[ ! -r $ZDOTDIR/.zshenv ]] || source "$ZDOTDIR/.zshenv"' >> "$start/.zshenv"
    printf 'clusterq_zdotdir=$ZDOTDIR ZDOTDIR=%q\n' "$start" >> "$start/.zshenv"
    printf '%s\n' 'command rm -r -- "$ZDOTDIR"' 'ZDOTDIR=$clusterq_zdotdir' \
        '[[ ! -r $ZDOTDIR/.zshrc ]] || source "$ZDOTDIR/.zshrc"' "$after" > "$start/.zshrc"
    ZDOTDIR=$start exec "$clusterq_shell" -i
fi
exec "$BASH" --rcfile <(printf '%s\n' "$before" '[[ ! -r ~/.bashrc ]] || source ~/.bashrc' "$after") -i
