-- Sets or removes logs of attempts beside their runs, unless a run has left Redis. KEYS has two for each
-- log, and so has ARGV.
for i = 1, #ARGV, 2 do
  local run, logs, name, text = KEYS[i], KEYS[i + 1], ARGV[i], ARGV[i + 1]
  if text == '' then
    redis.call('HDEL', logs, name)
  elseif redis.call('EXISTS', run) == 1 then
    redis.call('HSET', logs, name, text)
  end
end
