# shellcheck shell=sh disable=SC2034
# Sourced in a subshell. It leaves in PYTHONPATH what the job would have without clusterq, and puts the hooks of the
# frozen code, the agent and the sandbox into clusterq_hooks, each with a colon after it.
clusterq_rest=${PYTHONPATH+$PYTHONPATH:} clusterq_own='' clusterq_hooks=''
while [ -n "$clusterq_rest" ]; do
    clusterq_entry=${clusterq_rest%%:*} clusterq_rest=${clusterq_rest#*:}
    case $clusterq_entry in
        */code/.clusterq | */clusterq_agent/hook) ;;
        */python) [ -e "${clusterq_entry%/*}/task-prolog" ] ;;
        *) false ;;
    esac && clusterq_hooks=$clusterq_hooks$clusterq_entry: && continue
    clusterq_own=$clusterq_own$clusterq_entry:
done
# Something else, such as a module, may have set it afresh.
case $clusterq_hooks in
    */code/.clusterq:*) ;;
    *) clusterq_hooks=$clusterq_hooks$CLUSTERQ_CODE/.clusterq: ;;
esac
PYTHONPATH=${clusterq_own%:}
[ -n "$clusterq_own" ] || unset PYTHONPATH
