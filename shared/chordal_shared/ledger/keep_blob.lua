-- Keeps a value beside its run. The values of a run that does not exist yet, or any more, expire.
local BLOBS, RUN = unpack(KEYS)
local digest, text, stopping, seconds = unpack(ARGV)
local call = redis.call

-- A run that is stopping may write to a full Redis, which lets a script go on once it has tried a removal.
if call('HEXISTS', RUN, stopping) == 1 then call('HDEL', BLOBS, '') end
call('HSETNX', BLOBS, digest, text)
if call('EXISTS', RUN) == 0 then call('EXPIRE', BLOBS, seconds) end
