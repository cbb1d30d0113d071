-- Replaces a sealed run with its summary, unless its log has grown since it was read.
-- It frees before it adds, since a full Redis lets a script go on once it has written something.
local RUN, LOG, BLOBS, COMPLETION, PLAN, ENDED, SEALED = unpack(KEYS)
local run_id, length, summary = unpack(ARGV)
local call = redis.call

if call('EXISTS', RUN) == 0 then return call('HEXISTS', SEALED, run_id) end
if call('LLEN', LOG) ~= tonumber(length) then return 0 end

call('UNLINK', RUN, LOG, BLOBS, COMPLETION)
call('ZREM', ENDED, run_id)
call('HSET', SEALED, run_id, summary)
if call('HINCRBY', PLAN, 'runs', -1) <= 0 then call('UNLINK', PLAN) end
return 1
