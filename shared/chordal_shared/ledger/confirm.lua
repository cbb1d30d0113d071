-- Makes a change for WAIT to wait for, even on a full Redis, and names the server's line of replication.
redis.call('DEL', KEYS[1] .. '\0')
redis.call('SET', KEYS[1], 1)
return string.match(redis.call('INFO', 'replication'), 'master_replid:%x+')
