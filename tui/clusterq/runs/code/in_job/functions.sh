# shellcheck shell=sh
# Prints the path from which a script is to be read: its frozen version, or else the path itself.
clusterq_frozen_script() {
    bash -p "$CLUSTERQ_CODE/.clusterq/find-script.sh" "$1" 2> /dev/null || printf '%s' "$1"
}
