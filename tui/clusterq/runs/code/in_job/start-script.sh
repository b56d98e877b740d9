# shellcheck shell=bash
# Stands before `./name.sh` or `sh name.sh` in a job whose files changed while it waited. The kernel and sh have
# no hook, and would read the live script.
for word; do
    if [[ -f ${CLUSTERQ_CODE%/*}/edited/names/${word##*/} ]]; then
        exec python3 -I -S "$CLUSTERQ_CODE/.clusterq/ask.py" start "$@"
    fi
done
exec "$@"
