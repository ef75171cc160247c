#!/bin/bash
# Leaves a batch job's diagnosis in OUTPUT.diagnosis.txt. In slurm.conf: Epilog=/etc/slurm/fabricwatch-epilog.sh
#
# Slurm runs this as root, and drains the node if it fails. So root only starts a clock and becomes the job's
# owner: it never opens, or even reads the name of, a file that the owner chose.
#
# It reads the job's standard output and error, but not the files of srun --output. It adds nccl.*.jobID.log and
# nccl_trace.jobID_rank_* from the job's working folder, /var/log/nccl and the folders of run.logs. Without any, it
# takes the nccl.HOST.*.log of the job's hosts that changed since its start.
#
# It replaces any file of the diagnosis's name, and uses slurm-JOBID.diagnosis.txt if that name is too long. It
# writes nothing if nothing is recognised. A diagnosis that fails, or passes its time or 4 GiB, says so in the file.
#
# It needs bash 4.4, GNU coreutils, find and setpriv. A wrapper can set the three variables below. Keep the seconds
# under Slurm's own epilog timeout. The settings are used if the job's owner can read them.

# Slurm gives an epilog no PATH, and none of the job's own variables.
export PATH=${FABRICWATCH_EPILOG_PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}
seconds=${FABRICWATCH_EPILOG_SECONDS:-20}
settings=${FABRICWATCH_EPILOG_SETTINGS:-/etc/fabricwatch/fabricwatch.toml}

become_owner() {
    local uid=$SLURM_JOB_UID gid=${SLURM_JOB_GID:-} groups=--init-groups
    [[ $uid =~ ^[0-9]+$ && $SLURM_JOB_ID =~ ^[0-9]+$ ]] || return
    # One node of the job asks the controller, and not thousands. This call needs no controller.
    if [[ -n ${SLURM_JOB_NODELIST:-} ]]; then
        [[ $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1) == "$SLURMD_NODENAME" ]] || return
    fi
    local become=()
    if [[ $uid != "$EUID" ]]; then
        [[ $gid =~ ^[0-9]+$ ]] || gid=$(id -g "$uid") || return
        id "$uid" || groups=--clear-groups
        become=(setpriv --reuid "$uid" --regid "$gid" "$groups" --inh-caps=-all --no-new-privs)
    fi
    # Without PYTHONNOUSERSITE, Python would run code from the owner's home, outside the job's limits.
    exec "${become[@]}" env -i PATH="$PATH" LC_ALL=C PYTHONUTF8=1 PYTHONNOUSERSITE=1 ${SLURM_CONF:+"SLURM_CONF=$SLURM_CONF"} \
        bash -c "$(declare -f field expand followed_folders add_nccl_files diagnose)"'; diagnose "$@"' fabricwatch-epilog \
        "$SLURM_JOB_ID" "$SLURMD_NODENAME" "${SLURM_JOB_NODELIST:+chosen}" "$1" "$2"
}

# A value of `scontrol show job` that has a line to itself. It may hold spaces and line breaks.
field() {
    [[ $job == *$'\n'"   $1="* ]] || return
    local rest=${job##*$'\n'"   $1="}
    printf %s "${rest%%$'\n   '*}"
}

# Fills in the file name patterns that some versions of scontrol leave as they are.
expand() {
    local rest=$1 value
    while [[ ! -e $1 && $rest =~ ^([^%]*)%([0-9]?)(.)(.*)$ ]]; do
        printf %s "${BASH_REMATCH[1]}"
        local width=${BASH_REMATCH[2]} letter=${BASH_REMATCH[3]}
        rest=${BASH_REMATCH[4]}
        case $letter in
            j | J) printf "%0${width}d" "$id" ;;
            A) [[ $job =~ \ ArrayJobId=([0-9]+) ]] && value=${BASH_REMATCH[1]} || value=$id
               printf "%0${width}d" "$value" ;;
            a) [[ $job =~ \ ArrayTaskId=([0-9]+) ]] && printf "%0${width}d" "${BASH_REMATCH[1]}" ;;
            n | t) printf "%0${width}d" 0 ;;
            N) printf %s "$batch_host" ;;
            s) printf batch ;;
            u) printf %s "$(id -un)" ;;
            x) value=${job#* JobName=}; printf %s "${value%%$'\n   '*}" ;;
            %) printf %% ;;
            *) printf %s "%$width$letter" ;;
        esac
    done
    printf %s "$rest"
}

# The folders in which the daemon follows logs: the part of each glob of run.logs before its first wildcard.
followed_folders() {
    local rest glob list='(^|[^a-z_])logs *= *\[(("[^"]*"|[^]"])*)' string=$'["\'](/[^"\']*)["\'](.*)'
    [[ -r $settings && $(grep -v '^ *#' "$settings") =~ $list ]] && rest=${BASH_REMATCH[2]}
    echo /var/log/nccl
    while [[ $rest =~ $string ]]; do
        glob=${BASH_REMATCH[1]} rest=${BASH_REMATCH[2]}
        [[ -d $glob ]] && glob+=/
        glob=${glob%%[*?[]*}
        echo "${glob%/*}"
    done
}

# Adds the files that `fabricwatch doctor` has NCCL and PyTorch write, which hold the job's id in their names.
add_nccl_files() {
    local folder host path folders=() found=() names=() since=()
    mapfile -t folders < <(followed_folders | sort -u)
    folders+=("$(field WorkDir)")
    for folder in "${folders[@]}"; do
        for path in "$folder"/nccl.*".job$id.log" "$folder/nccl_trace.job${id}_rank_"*; do
            [[ -f $path && -r $path ]] && found+=("$path")
        done
    done
    # Variables that were set before the job was submitted have no id, so its hosts and its start must do.
    if ((!${#found[@]})) && [[ $job =~ \ NodeList=([^[:space:]]+) ]]; then
        for host in $(scontrol show hostnames "${BASH_REMATCH[1]}"); do
            names+=(-o -name "nccl.${host%%.*}.*.log")
        done
        [[ $job =~ \ StartTime=([0-9][0-9T:-]+) ]] && since=(-newermt "${BASH_REMATCH[1]}")
        mapfile -d '' found < <(find -H "${folders[@]}" -maxdepth 1 -type f -readable "${since[@]}" \
            \( -false "${names[@]}" \) ! -name '*.job[0-9]*.log' -print0)
    fi
    files+=("${found[@]}")
}

diagnose() {
    local id=$1 node=$2 chosen=$3 seconds=$4 settings=$5 job batch_host name path files=()
    job=$(scontrol show job "$id") || return
    # An array's own id lists all of its tasks.
    job=$'\n\n'$job
    [[ $job == *$'\n\n'"JobId=$id "* ]] || return
    job=" ${job#*$'\n\n'"JobId=$id "}"
    job=${job%%$'\n\nJobId='*}
    batch_host=$(field BatchHost)
    [[ -n $chosen || $batch_host == "$node" ]] || return
    for name in StdOut StdErr; do
        path=$(expand "$(field $name)")
        [[ -z $path || $path == /* ]] || path=$(field WorkDir)/$path
        [[ -f $path && -r $path ]] && files+=("$path")
    done
    ((${#files[@]})) || return

    local verdict status outputs=("${files[@]}")
    add_nccl_files
    [[ -r $settings ]] && export FABRICWATCH_CONFIG=$settings
    ulimit -v $((4 << 20)) -c 0
    verdict=$(timeout -s KILL "$seconds" nice fabricwatch diagnose -- "${files[@]}" 2>&1)
    status=$?
    case $status in
        0 | 1) ;;
        3 | 126 | 127) return ;; # not a training job, or fabricwatch is not installed here
        124 | 137) verdict="No diagnosis within $seconds s. Run: fabricwatch diagnose ${outputs[*]@Q}, with NCCL's own files" ;;
        *) verdict="No diagnosis. $verdict" ;;
    esac

    # Renaming replaces a link or a pipe of that name, where writing would follow it.
    local folder=${files[0]%/*} draft
    draft=$(mktemp "$folder/.fabricwatch.XXXXXX") || return
    printf '%s\n' "$verdict" >"$draft" &&
        { mv -fT "$draft" "${files[0]}.diagnosis.txt" || mv -fT "$draft" "$folder/slurm-$id.diagnosis.txt"; }
    rm -f "$draft"
}

# With KILL, timeout ends its whole process group, itself too, so it waits for nothing stuck on a hung mount.
[[ $seconds =~ ^[1-9][0-9]*$ ]] || seconds=20
(
    cd / && timeout -s KILL $((seconds + 3)) \
        bash -c "$(declare -f)"'; become_owner "$@"' fabricwatch-epilog "$seconds" "$settings"
    true
) </dev/null >/dev/null 2>&1
exit 0
