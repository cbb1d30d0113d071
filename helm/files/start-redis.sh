# Starts one of a replicated Redis's servers, or the Sentinel beside it. $1 says which, and the rest are options.
#
# Each keeps its role in a file on the volume, which it rewrites at a failover. So only a pod with a new
# volume has to find out who the primary is. HOSTS names the servers in the order of their pods.
set -eu
: "${REDISCLI_AUTH:?the Redis password is empty}" "${PORT:=6379}" "${SENTINEL_PORT:=26379}"
part=$1
shift
first=${HOSTS%% *}
own=$(echo "$HOSTS" | cut -d ' ' -f "$((${POD##*-} + 1))")

known_primary() {
    for host in $HOSTS; do
        [ "$host" != "$own" ] || continue
        named=$(timeout 2 redis-cli -h "$host" -p "$SENTINEL_PORT" sentinel get-master-addr-by-name chordal 2>/dev/null | head -n 1)
        case " $HOSTS " in *" ${named:-none} "*) echo "$named" && return ;; esac
    done
}

# The password may have changed since Redis wrote it into the file, and Sentinel does not quote it.
forget_password() { sed -i -E '/^(user default|requirepass|sentinel auth-pass) /d' "$1"; }

if [ "$part" = sentinel ]; then
    until [ -e sentinel.conf ]; do sleep 1; done
    forget_password sentinel.conf
    exec redis-server sentinel.conf --sentinel --port "$SENTINEL_PORT" --requirepass "$REDISCLI_AUTH" \
        --sentinel auth-pass chordal "$REDISCLI_AUTH" --sentinel announce-ip "$own" "$@"
fi

if [ ! -e sentinel.conf ]; then
    # An empty server that came back as the primary would empty its replicas. It stays down until one is promoted.
    while primary=$(known_primary) && [ "$primary" = "$own" ] && [ ! -e appendonlydir ]; do
        echo "this volume is new, so waiting for the Sentinels to promote a replica"
        sleep 1
    done
    : "${primary:=$first}"
    if [ "$primary" = "$own" ]; then echo; else echo "replicaof $primary $PORT"; fi >redis.conf
    cat >sentinel.new <<END
sentinel resolve-hostnames yes
sentinel announce-hostnames yes
sentinel monitor chordal $primary $PORT $(($(echo "$HOSTS" | wc -w) / 2 + 1))
sentinel down-after-milliseconds chordal ${DOWN_AFTER_MS:-3000}
sentinel failover-timeout chordal 10000
END
    mv sentinel.new sentinel.conf
fi
forget_password redis.conf
exec redis-server redis.conf --port "$PORT" --requirepass "$REDISCLI_AUTH" --masterauth "$REDISCLI_AUTH" \
    --replica-announce-ip "$own" "$@"
