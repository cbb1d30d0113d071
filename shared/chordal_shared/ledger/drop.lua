-- Replaces sealed runs with their summaries. After the first two, KEYS has six for each run, and ARGV three.
-- It answers 1 for a run that it dropped, 2 for one that was sealed already, and 0 for one whose log has grown
-- since it was read. It frees before it adds, since a full Redis lets a script go on once it has written.
local ENDED, SEALED = KEYS[1], KEYS[2]
local call = redis.call

local function drop(run_id, length, summary, run, log, blobs, completion, live_logs, plan)
  if call('EXISTS', run) == 0 then return 2 * call('HEXISTS', SEALED, run_id) end
  if call('LLEN', log) ~= tonumber(length) then return 0 end
  call('UNLINK', run, log, blobs, completion, live_logs)
  call('ZREM', ENDED, run_id)
  call('HSET', SEALED, run_id, summary)
  if call('HINCRBY', plan, 'runs', -1) <= 0 then call('UNLINK', plan) end
  return 1
end

local answers = {}
for i = 0, #ARGV / 3 - 1 do
  answers[i + 1] = drop(ARGV[3 * i + 1], ARGV[3 * i + 2], ARGV[3 * i + 3], unpack(KEYS, 6 * i + 3, 6 * i + 8))
end
return answers
