-- Runs one command on one key. A full Redis lets a script go on once it has tried to remove something.
redis.call('DEL', KEYS[1] .. '\0')
return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))
