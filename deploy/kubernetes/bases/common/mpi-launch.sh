#!/usr/bin/env bash
# Runs trtllm-serve with one MPI rank on each of GPUS x NODES GPUs.
#   mpi-launch.sh ARGUMENTS   on the first node: trtllm-serve with these arguments
#   mpi-launch.sh follow      on the others: an SSH server, through which mpirun starts ranks
#   mpi-launch.sh wait        on the others: returns once their ranks have ended
set -euo pipefail

# Dynamo's operator gives the first node's name. The others' follow from it.
follower_address() {
  local number=$1
  if [[ $DYNAMO_LEADER_ADDRESS == *-ldr-0.* ]]; then  # Grove
    echo "${DYNAMO_LEADER_ADDRESS%-ldr-0.*}-wkr-$((number - 1)).${DYNAMO_LEADER_ADDRESS##*-ldr-0.}"
  else  # LeaderWorkerSet
    echo "${DYNAMO_LEADER_ADDRESS%%.*}-$number.${DYNAMO_LEADER_ADDRESS#*.}"
  fi
}

lead() {
  local hosts="${DYNAMO_LEADER_ADDRESS:-localhost}:$GPUS" options=() number address
  if ((NODES > 1)); then
    # ssh refuses a key that others can read, as a mounted secret may be.
    install -m 600 "$SSH_KEYS/private.key" "$scratch/key"
    # Each pod makes a new host key, so there is none to know beforehand.
    local ssh=(ssh -p "$SSH_PORT" -i "$scratch/key" -o BatchMode=yes -o ConnectTimeout=5
      -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error)
    for ((number = 1; number < NODES; number++)); do
      address=$(follower_address "$number")
      until "${ssh[@]}" "$address" true; do
        echo "waiting for the node $address" >&2
        sleep 2
      done
      hosts+=",$address:$GPUS"
    done
    # Only this node has the key, so it must start all the others itself.
    options=(--mca plm_rsh_agent "${ssh[*]}" --mca plm_rsh_no_tree_spawn 1)
  fi
  # Unbound, since a rank needs more than the one core that mpirun would give it.
  exec mpirun --allow-run-as-root --bind-to none --mca pml ob1 "${options[@]}" \
    --host "$hosts" -n $((GPUS * NODES)) trtllm-llmapi-launch trtllm-serve "$@"
}

follow() {
  PATH+=:/usr/sbin
  if ! command -v sshd >/dev/null; then
    echo "this image has no sshd, so it is installed now; without internet, add it to the image" >&2
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes openssh-server
  fi
  if ((EUID == 0)); then mkdir -p /run/sshd; fi
  ssh-keygen -q -t ed25519 -N "" -f "$scratch/host-key"
  # An SSH session would start without the image's paths and the pod's variables.
  export -p >"$scratch/variables"
  exec "$(command -v sshd)" -D -e -f /dev/null -p "$SSH_PORT" -h "$scratch/host-key" \
    -o "AuthorizedKeysFile=$SSH_KEYS/private.key.pub" -o StrictModes=no \
    -o AuthenticationMethods=publickey -o UsePAM=yes \
    -o "ForceCommand=bash -c 'source $scratch/variables; eval \"\$SSH_ORIGINAL_COMMAND\"'"
}

scratch=$(mktemp -d)
case $1 in
  follow) follow ;;
  # Open MPI's daemon, in its versions 4 and 5.
  wait) while pgrep --exact 'orted|prted' >/dev/null; do sleep 1; done ;;
  *) lead "$@" ;;
esac
