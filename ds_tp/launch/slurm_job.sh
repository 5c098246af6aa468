cd -- "$work_dir" || exit
unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT # left by the submitting shell, they would outrank srun's own

checkpoints() { ls "$run_dir/checkpoints" 2>/dev/null; }
is_finished() { [[ -d $run_dir/checkpoints/step-$(printf %08d "$steps") ]]; }
has_saved() { [[ $(checkpoints) != "$inherited" ]]; } # a job that saved nothing would be requeued for ever
inherited=$(checkpoints)

# A requeued job goes on from its own checkpoint. Until it has one, a resume path still holds.
overrides=()
if ((${SLURM_RESTART_COUNT:-0})) && [[ $resume == never || $inherited == *step-* ]]; then
    overrides=(train.resume=auto)
fi

out_of_time=0 cancelled=0 requeued=0
requeue() {
    ((requeued)) && return
    requeued=1
    echo "Out of time. Requeueing job $SLURM_JOB_ID, to go on from its newest checkpoint."
    scontrol requeue "$SLURM_JOB_ID"
}
# SIGTERM is scancel, preemption or the limit itself. SIGKILL follows it, so this cannot wait for the ranks.
on_term() {
    if [[ $(squeue -h --states=all -j "$SLURM_JOB_ID" -o %r) != TimeLimit ]]; then
        cancelled=1
        return
    fi
    out_of_time=1
    if has_saved && ! is_finished; then requeue; fi
}
trap 'out_of_time=1; kill -USR1 "$!"' USR1 # srun passes it on, and the ranks finish the step and save
trap on_term TERM
srun "${tasks[@]}" --export=ALL --kill-on-bad-exit=1 \
    "$python" -m ds_tp.train --config-file "$config" "${overrides[@]}" &
while kill -0 "$!" 2>/dev/null; do wait "$!"; done # each signal ends a wait early
wait "$!"
status=$?

if ((out_of_time && !cancelled)) && ! is_finished; then
    if ((status == 0)) || has_saved; then
        requeue || exit
    else
        echo "ds-tp: error: the time ran out before the ranks could save. Raise the job's time limit." >&2
    fi
fi
exit "$status"
