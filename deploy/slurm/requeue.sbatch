#!/bin/bash
# Runs a command under srun. If it fails, requeues the job without the culprit's hosts, or stops if another
# attempt would be of no use. The command must resume from its own checkpoint.
#
#   sbatch --nodes=16 --gpus-per-node=8 requeue.sbatch torchrun ... train.py
#
# It sets NCCL_DEBUG=INFO unless you set another level. Each attempt's output is copied to a folder in
# attempts-JOBID/, or in REQUEUE_FOLDER. The command knows it as $ATTEMPT_DIR, and dumps in it are judged too.
#
# It stops if the job was cancelled, if the verdict needs a fix, after REQUEUE_MAX_FAILURES, or after
# REQUEUE_MAX_WITHOUT_PROGRESS attempts in a row with no new step. Without step lines, lasting
# REQUEUE_PROGRESS_SECONDS is progress. After any other failure it requeues, also with no diagnosis.
#
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

max_failures=${REQUEUE_MAX_FAILURES:-10}
max_without_progress=${REQUEUE_MAX_WITHOUT_PROGRESS:-3}
# Where a log has no step lines, an attempt that lasts this long counts as progress.
progress_seconds=${REQUEUE_PROGRESS_SECONDS:-3600}

say() { printf 'requeue.sbatch: %s\n' "$*" >&2; }
stop() { say "not requeued: $*"; exit "$status"; }
is_number() { [[ $1 =~ ^(0|[1-9][0-9]{0,17})$ ]]; }

status=2
(($#)) || stop "usage: sbatch requeue.sbatch COMMAND..."
for limit in "$max_failures" "$max_without_progress" "$progress_seconds"; do
    is_number "$limit" || stop "the REQUEUE_* variables must be whole numbers"
done

# One task of an array has the id of the whole array, so a task goes by its index.
job=${SLURM_JOB_ID:?submit this with sbatch}
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
folder=$(realpath -m -- "${REQUEUE_FOLDER:-.}/attempts-$job")
# Each attempt is judged alone, with whatever else the command writes to this folder.
export ATTEMPT_DIR=$folder/${SLURM_RESTART_COUNT:-0}
mkdir -p "$ATTEMPT_DIR" || stop "cannot make $ATTEMPT_DIR"

# NCCL's start-up lines tie ranks to hosts.
export NCCL_DEBUG=${NCCL_DEBUG:-INFO}
srun --label --kill-on-bad-exit=1 "$@" 2>&1 | tee -p "$ATTEMPT_DIR/output.log"
status=${PIPESTATUS[0]} lasted=$SECONDS
((status)) || exit 0

fabricwatch diagnose -- "$ATTEMPT_DIR" >"$ATTEMPT_DIR.diagnosis.txt"
{ read -r action; read -r severity; read -r reason; read -r exclude; read -r drain; read -r step; } < <(
    fabricwatch diagnose --get action --get severity --get reason --get exclude --get drain --get step -- "$ATTEMPT_DIR"
)
say "the command exited with status $status (${reason:-no cause found}): see $ATTEMPT_DIR.diagnosis.txt"
[[ -z $drain ]] || say "ask the cluster's operator to drain $drain"
# A warning, such as for a slow set-up, is not what stopped the job.
[[ $action != fix || $severity != critical ]] || stop "it would fail again unchanged"

failures=0 without_progress=0 furthest=0
[[ ! -e $folder/failures ]] || read -r failures without_progress furthest <"$folder/failures"
for count in "$failures" "$without_progress" "$furthest"; do
    is_number "$count" || stop "$folder/failures is damaged"
done
if is_number "$step" && ((step > furthest)); then
    without_progress=0 furthest=$step
elif [[ -z $step ]] && ((lasted >= progress_seconds)); then
    without_progress=0
else
    without_progress=$((without_progress + 1))
fi
failures=$((failures + 1))
echo "$failures $without_progress $furthest" >"$folder/failures" || stop "failures cannot be counted"
((without_progress < max_without_progress)) || stop "a crash loop: $without_progress attempts in a row made no progress"
((failures < max_failures)) || stop "it has failed $failures times"

read -r state excluded < <(squeue --noheader --jobs="$job" --format='%T %x')
[[ $state == RUNNING ]] || stop "Slurm says that the job is ${state:-unknown}"
[[ $excluded != '(null)' ]] || excluded=

# A log can name any host, and Slurm refuses the whole list for one that it does not know.
culprits=
[[ -z $exclude ]] || culprits=$(
    scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -Fx -f <(scontrol show hostnames "$exclude") | paste -sd,
)

# The list can change only while the job is pending, and requeuing signals this script. It has Slurm's
# KillWait, 30 seconds by default, for the two calls that follow.
say "requeuing${culprits:+ without $culprits}"
trap '' TERM
scontrol requeuehold "$job" || stop "scontrol refused"
if [[ -n $culprits ]]; then
    scontrol update JobId="$job" ExcNodeList="${excluded:+$excluded,}$culprits" ||
        say "could not exclude $culprits, so the job may get the same hosts"
fi
scontrol release "$job" || say "the job is still held. Run: scontrol release $job"
exit "$status"
