#!/bin/bash
#SBATCH --job-name=ds-tp
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch [SBATCH OPTIONS] launch/run_train.sh --config-file CONFIG [--tp N --pp N --dp N --cp N ...]
#
# Trains in this job if its allocation can hold the layout. If not, it submits a job that can, and ends.
# It takes every option of `ds-tp slurm`; see docs/clusters.md.
set -eo pipefail

fail() {
    echo "ds-tp: error: $1" >&2
    exit 2
}

find_python() {
    local script=$0 python
    # sbatch runs a copy of this file, and only the queue knows where the original is.
    [[ -z $SLURM_JOB_ID ]] || script=$(squeue -h -j "$SLURM_JOB_ID" -o %o)
    for python in python python3 "${script%run_train.sh*}../.venv/bin/python" .venv/bin/python; do
        # Within the checkout any Python finds ds_tp, so look for DeepSpeed too.
        if "$python" -c 'from importlib.util import find_spec as f; assert f("ds_tp") and f("deepspeed")' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    fail "found no Python with ds_tp installed. Activate its environment, or set DS_TP_PYTHON."
}

config='' arguments=()
while (($#)); do
    case $1 in
    --config[-_]file) config=$2 && shift $(($# > 1)) ;;
    --config[-_]file=*) config=${1#*=} ;;
    *) arguments+=("$1") ;;
    esac
    shift
done
[[ $config ]] || fail "give --config-file CONFIG."

python=${DS_TP_PYTHON:-$(find_python)}
exec "$python" -m ds_tp slurm "$config" --use-allocation "${arguments[@]}"
