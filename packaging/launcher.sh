#!/bin/sh
# Becomes the real stepserve. The dynamic loader would name a missing library, but not the fix.
self=$(readlink -f "$0")
home=${self%/*/*}/lib/stepserve
for file in libtorch_cpu.so libc10.so stepserve; do
    if [ ! -r "$home/$file" ]; then
        echo "error: cannot read $home/$file; unpack the whole archive, and link to its bin/stepserve rather than copying it" >&2
        exit 2
    fi
done
exec "$home/stepserve" "$@"
