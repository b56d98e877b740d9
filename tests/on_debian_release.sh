#!/bin/bash
# Runs the tests that need Slurm against the Slurm of other Debian releases, as an ordinary user.
#   tests/on_debian_release.sh VENV SUITE...
# It needs root and debootstrap, and a virtual environment whose Python is not in /usr (pyenv's or uv's).
# PYTEST_ARGUMENTS chooses other tests.
set -euo pipefail

venv=$(realpath "$1")
repository=$(realpath "$(dirname "$0")/..")
python_home=$("$venv/bin/python" -c 'import sys; print(sys.base_prefix)')
roots=${DEBIAN_ROOTS:-${XDG_CACHE_HOME:-$HOME/.cache}/clusterq/debian}
default_tests="tests/slurm tests/sandbox tests/runs tests/site tests/launch tests/preflight/test_shapes.py
    tests/explain tests/shell tests/sbatch tests/formats tests/app/test_job_list.py tests/app/test_jobs_screen.py
    tests/chains tests/compare tests/queue tests/sweeps --deselect tests/launch/test_quantization.py"
read -rd '' -a tests <<< "${PYTEST_ARGUMENTS:-$default_tests}" || true
if [[ $python_home == /usr ]]; then
    echo "The environment's Python is in /usr, which cannot be mounted into another release." >&2
    exit 2
fi

status=0
for suite in "${@:2}"; do
    root=$roots/$suite
    if [[ ! -d $root/home/tester ]]; then
        mkdir -p "$roots"
        [[ -x $root/usr/bin/apt-get ]] || debootstrap --variant=minbase "$suite" "$root" > "$root.log"
        # Installed, where `make test` has them unpacked; and with no service started.
        printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$root/usr/sbin/policy-rc.d"
        DEBIAN_FRONTEND=noninteractive chroot "$root" apt-get install -qq --yes --no-install-recommends \
            slurmctld slurmd slurm-client munge libnss-wrapper git procps libffi8 libsqlite3-0 >> "$root.log" 2>&1
        chroot "$root" useradd --create-home tester
    fi
    cp /etc/hosts /etc/resolv.conf "$root/etc/"
    echo "== $suite"
    # The mounts exist only in this namespace, and go with it.
    # shellcheck disable=SC2016
    unshare --mount bash -euc '
        root=$1 repository=$2 venv=$3
        for folder in /dev /proc /sys "$repository" "$venv" "$4"; do
            mkdir -p "$root$folder"
            chmod a+rx "$root/root"
            mount --rbind "$folder" "$root$folder"
        done
        exec chroot --userspec=tester:tester "$root" env --ignore-environment --chdir="$repository" \
            HOME=/home/tester PATH="$venv/bin:/usr/bin:/bin" LANG=C.UTF-8 RECORD_SLURM="${RECORD_SLURM:-}" \
            HYPOTHESIS_STORAGE_DIRECTORY=/home/tester/hypothesis pytest -q -p no:cacheprovider "${@:5}"
    ' bash "$root" "$repository" "$venv" "$python_home" "${tests[@]}" || status=1
done
exit "$status"
