#!/bin/bash
# One node: node.sh NAME FOLDER IMAGE_ARCHIVES CGROUP..., with a line for each archive.
# kubelet's plugin folder is a fixed path, so each node has namespaces of its own. This script is
# the first process in them, and ending it ends the node's pods and drops its mounts.
set -eu
name=$1 folder=$2 images=$3

if [ $$ != 1 ]; then
    for group in "${@:4}"; do echo $$ >"$group/cgroup.procs"; done
    exec unshare --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc \
        --propagation private bash "$0" "$@"
fi

echo "$name" >/proc/sys/kernel/hostname
umount -R /sys/fs/cgroup
if [ $# = 4 ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # A cgroup that hands controllers on may hold no process itself.
    mkdir /sys/fs/cgroup/node
    for pid in $(</sys/fs/cgroup/cgroup.procs); do echo "$pid" >/sys/fs/cgroup/node/cgroup.procs; done
    for controller in $(</sys/fs/cgroup/cgroup.controllers); do
        echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
    done
else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for group in "${@:4}"; do
        hierarchy=$(echo "$group" | cut -d/ -f5)
        mkdir "/sys/fs/cgroup/$hierarchy"
        mount -t cgroup -o "${hierarchy/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$hierarchy"
    done
fi

mount --bind "$folder/lib" /var/lib
mount --bind "$folder/log" /var/log
mount -t tmpfs tmpfs /run
# kubelet changes these for the whole machine unless they already read as it likes.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$(mktemp -p /run)
    echo "${setting#*=}" >"$stand_in"
    mount --bind "$stand_in" "/proc/sys/${setting%=*}"
done
if [ -d "$folder/numa" ]; then
    mount --bind "$folder/numa/nodes" /sys/devices/system/node
    mount --bind "$folder/numa/cpus-online" /sys/devices/system/cpu/online
    # kubelet gives up if it must create these with CPUs that the kernel does not have.
    if [ $# = 4 ]; then hierarchies=(/sys/fs/cgroup); else hierarchies=(/sys/fs/cgroup/*); fi
    mkdir "${hierarchies[@]/%//kubepods}"
fi
mount --make-rshared /

containerd --config "$folder/containerd.toml" >"$folder/containerd.log" 2>&1 &
until [ -e /var/lib/imported ]; do
    xargs -d '\n' -n 1 ctr --namespace k8s.io images import <<<"$images" &&
        touch /var/lib/imported || sleep 0.2
done
while true; do
    kubelet --config "$folder/kubelet.json" --kubeconfig "$KUBECONFIG" --hostname-override "$name" \
        --node-ip "$(<"$folder/address")" --root-dir "$(<"$folder/root-dir")" \
        -v 2 >>"$folder/kubelet.log" 2>&1 || sleep 1
done
