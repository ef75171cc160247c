#!/bin/bash
# Leaves a batch job's diagnosis in OUTPUT.diagnosis.txt. In slurm.conf: Epilog=/etc/slurm/fabricwatch-epilog.sh
#
# Slurm runs this as root, and drains the node if it fails. So root only starts a clock and becomes the job's
# owner: it never opens, or even reads the name of, a file that the owner chose.

# Slurm gives an epilog no PATH, and none of the job's own variables.
export PATH=${FABRICWATCH_EPILOG_PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}
seconds=${FABRICWATCH_EPILOG_SECONDS:-20}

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
        bash -c "$(declare -f field expand diagnose)"'; diagnose "$@"' fabricwatch-epilog \
        "$SLURM_JOB_ID" "$SLURMD_NODENAME" "${SLURM_JOB_NODELIST:+chosen}" "$1"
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

diagnose() {
    local id=$1 node=$2 chosen=$3 seconds=$4 job batch_host name path files=()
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

    local settings=/etc/fabricwatch/fabricwatch.toml verdict status
    [[ -r $settings ]] && export FABRICWATCH_CONFIG=$settings
    ulimit -v $((4 << 20)) -c 0
    verdict=$(timeout -s KILL "$seconds" nice fabricwatch diagnose -- "${files[@]}" 2>&1)
    status=$?
    case $status in
        0 | 1) ;;
        3 | 126 | 127) return ;; # not a training job, or fabricwatch is not installed here
        124 | 137) verdict="No diagnosis within $seconds s. Run: fabricwatch diagnose ${files[*]@Q}" ;;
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
        bash -c "$(declare -f become_owner field expand diagnose)"'; become_owner "$1"' fabricwatch-epilog "$seconds"
    true
) </dev/null >/dev/null 2>&1
exit 0
