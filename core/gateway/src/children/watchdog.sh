# shellcheck shell=sh
# Waits until the node has ended, and kills the processes whose marks start with its number, $2. remove.sh follows.
trap '' HUP INT TERM
# Only the node has the other end of stdin, and it never writes.
read -r _

# Zombies stay in the list, so the loop ends when the list no longer changes.
previous=
while
    found=$(grep -lE "^Max file locks +[0-9]+ +$2[0-9]{9} " /proc/[0-9]*/limits)
    [ "$found" != "$previous" ]
do
    for file in $found; do
        pid=${file#/proc/}
        pid=${pid%/limits}
        kill -s KILL -- "-$pid" "$pid"
    done
    previous=$found
done
