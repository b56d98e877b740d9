# shellcheck shell=bash
# Sourced by the batch shell, before it enters the working folder.
# Where its stderr is silenced to hide a trace, clusterq_errors is the descriptor for messages.
export CLUSTERQ_CODE=${BASH_SOURCE[0]%/.clusterq/*} CLUSTERQ_CODE_JOB=$SLURM_JOB_ID
# A job that was submitted from another has inherited these.
unset CLUSTERQ_CODE_SHELL CLUSTERQ_CODE_EDITED CLUSTERQ_CODE_SETUP

# A crash of the file system can leave a hook empty, and the job would then run today's files without a word.
# BusyBox, which a small image has, knows no long options.
if ! (cd "$CLUSTERQ_CODE/.clusterq" && sha256sum -c checksums > /dev/null); then
    echo "clusterq: error: cannot read the job's frozen code: $CLUSTERQ_CODE is damaged" >&"${clusterq_errors:-2}"
    exit 1
fi

# Folders that went while the job waited come back empty, so that it can enter them and put its outputs there.
# A tree's top is listed with the inode of the folder that held it. If that differs, this node has another disk there.
while IFS= read -r -d '' clusterq_inode && IFS= read -r -d '' clusterq_folder; do
    [[ ! -e $clusterq_folder ]] || continue
    if [[ ! $clusterq_inode ]]; then
        mkdir "$clusterq_folder" 2> /dev/null || true
    elif [[ $(stat -L -c %i "${clusterq_folder%/*}/" 2> /dev/null) == "$clusterq_inode" ]]; then
        mkdir -m 700 "$clusterq_folder" 2> /dev/null || true
        echo "clusterq: $clusterq_folder is gone; the job runs its frozen code in a new folder of that name" >&"${clusterq_errors:-2}"
    fi
done < "$CLUSTERQ_CODE/.clusterq/folders"

# What changes after this moment, the job may have written.
clusterq_stamp=${CLUSTERQ_CODE%/*}/started/$SLURM_JOB_ID
if ! mkdir -p "${clusterq_stamp%/*}" || ! touch "$clusterq_stamp.${SLURM_RESTART_COUNT:-0}" ||
    ! { [[ -e $clusterq_stamp.first ]] || touch "$clusterq_stamp.first"; }; then
    echo "clusterq: error: the job cannot write to its run directory, which its frozen code needs" >&"${clusterq_errors:-2}"
    exit 1
fi
