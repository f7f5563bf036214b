#!/busybox sh
# The guest's first process. Its root is the host's, read-only, under a layer in memory that takes every write.
set -e
/busybox mkdir -p /bin /host /layer /new
/busybox --install -s /bin
trap 'poweroff -f' EXIT

for module in /modules/*; do insmod "$module"; done

# Without the cache, each import and each program's start asks the host again, which takes most of the time.
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm /new/dev/job
mount -t tmpfs shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
mount -t 9p -o "$options" job /new/dev/job

# A chroot would forbid user namespaces, and leave the initial file system in memory.
exec switch_root /new /bin/sh /dev/job/job.sh
