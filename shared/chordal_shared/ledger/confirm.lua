-- Makes a change for WAIT to wait for, even on a full Redis, and says how the server's replication stands.
redis.call('DEL', KEYS[1] .. '\0')
redis.call('SET', KEYS[1], 1)
return redis.call('INFO', 'replication')
