#!/bin/sh
# srun, scontrol and scancel for a batch file that runs under Ebbtide. The real ones would take
# SLURM_JOB_ID for one of Slurm's jobs.

say() { echo "ebbtide: $*" >&2; }

# Most batch files go on after a command has failed, and would end as a success.
refuse() {
  say "srun $1 cannot work here; $2"
  kill -s HUP "$EBBTIDE_SCRIPT_PID"
  exit 1
}

case "${0##*/} $1 $2" in
srun*) ;;
"scontrol show hostname"*) echo "${3:-$SLURM_JOB_NODELIST}" | tr , '\n'; exit ;;
"scontrol show"*) say "this is no Slurm job; see \`ebbtide explain $SLURM_JOB_ID\`"; exit ;;
*) say "${0##*/} is not passed on, since this is no Slurm job"; exit 1 ;;
esac

# This worker's tasks, and the whole job's. In a job that may span nodes they follow from where it
# was placed, whatever srun is told.
read -r tasks all_tasks may_span master <<END
$EBBTIDE_TASKS
END

while :; do
  case $1 in
  --) shift; break ;;
  -[luvQ] | -[luvQ][luvQ] | -K* | --label | --unbuffered | --verbose | --quiet | --kill-on-bad-exit | \
    --exclusive | --exact | --overlap) shift; continue ;;
  --*=*) option=${1%%=*} value=${1#*=}; shift ;;
  --* | -?) [ $# -gt 1 ] || refuse "$1" "give it a command"; option=$1 value=$2; shift 2 ;;
  -*) value=${1#-?} option=${1%"${1#-?}"}; shift ;;
  *) break ;;
  esac
  case $option=$value in
  -n=* | --ntasks=* | --ntasks-per-node=*)
    [ "$value" -gt 0 ] 2>/dev/null || refuse "$option=$value" "give it a number"
    $may_span || tasks=$value all_tasks=$value ;;
  --gpus-per-task=*) export SLURM_GPUS_PER_TASK="${value##*:}" ;;
  --gres=* | --gpus=* | --gpus-per-node=* | -G=*)
    $may_span || [ "${value##*:}" = "$SLURM_GPUS_ON_NODE" ] ||
      refuse "$option=$value" "a step gets all of the job's GPUs, so submit a job for each step" ;;
  -[AcJmNptwW]=* | --nodes=* | --nodelist=* | --cpus-per-* | --mem* | --*[-_]bind=* | --hint=* | \
    --distribution=* | --mpi=none | --export=ALL | --wait=* | --kill-on-bad-exit=* | --jobid=* | \
    --job-name=* | --time=* | --account=* | --partition=* | --threads-per-core=*) ;;
  *) refuse "$option=$value" "leave that option out" ;;
  esac
done
[ $# -gt 0 ] || refuse "without a command" "give it one"

$may_span && export MASTER_ADDR="$master"
export SLURM_NTASKS="$all_tasks" SLURM_NPROCS="$all_tasks" SLURM_STEP_NUM_TASKS="$all_tasks"
export SLURM_STEP_ID=0 SLURM_STEP_NODELIST="$SLURM_JOB_NODELIST"
[ "$tasks" -eq 1 ] && exec "$@"

# A signal that comes while the tasks start must reach the later ones too.
pids='' task=0 pending=''
for signal in TERM USR1 USR2; do
  trap "pending=$signal" $signal
done
while [ $task -lt "$tasks" ]; do
  (
    if [ "${each=${SLURM_GPUS_PER_TASK:-0}}" -gt 0 ]; then
      own=$((task * each + 1))-$(((task + 1) * each))
      export CUDA_VISIBLE_DEVICES="$(echo "$CUDA_VISIBLE_DEVICES," | cut -d, -f $own)"
    fi
    export SLURM_PROCID=$((SLURM_PROCID + task)) SLURM_LOCALID=$task EBBTIDE_TASK=$task
    # Bash would run a script without `#!` in this very process, and the wait below would not end.
    exec /bin/sh -c 'exec "$@"' srun "$@"
  ) &
  pids="$pids $!" task=$((task + 1))
done
# Until it has become its command, a task may have this shell's traps, and swallow the signal.
for pid in $pids; do
  while cmp -s /proc/$$/cmdline "/proc/$pid/cmdline" 2>/dev/null; do :; done
done
for signal in TERM USR1 USR2; do
  trap "kill -s $signal \$pids 2>/dev/null; interrupted=true" $signal
done
[ -z "$pending" ] || kill -s "$pending" $pids 2>/dev/null

# As srun does, it exits with the highest code.
highest=0
for pid in $pids; do
  interrupted=true
  while $interrupted; do
    interrupted=false
    wait "$pid"
    code=$?
  done
  [ $code -gt $highest ] && highest=$code
done
exit $highest
