-- Reads small runs whole, for sealing. KEYS are each run's hash, log, blobs and live logs.
-- It answers for as many runs as fit in one reply: with their fields, log and blobs, or with nothing for a run
-- that is large or damaged, or has live logs to record first.
local MOST_FIELDS, MOST_ENTRIES, MOST_BLOBS = 1000, 500, 32
local MOST_BYTES_OF_A_RUN, MOST_BYTES = 512 * 1024, 1024 * 1024
local call = redis.call
local answers, total = {}, 0

local function read(run, log, blobs, live_logs)
  if call('EXISTS', live_logs) == 1 then return end
  local blob_count, size = call('HLEN', blobs), 0
  if call('HLEN', run) > MOST_FIELDS or blob_count > MOST_BLOBS then return end
  local parts = {call('HGETALL', run), call('LRANGE', log, 0, MOST_ENTRIES), {}}
  for part = 1, 2 do
    for _, text in ipairs(parts[part]) do size = size + #text end
  end
  for _, digest in ipairs(blob_count > 0 and call('HKEYS', blobs) or {}) do
    size = size + call('HSTRLEN', blobs, digest)
  end
  total = total + size
  if #parts[2] > MOST_ENTRIES or size > MOST_BYTES_OF_A_RUN then return end
  if blob_count > 0 then parts[3] = call('HGETALL', blobs) end
  return parts
end

for first = 1, #KEYS - 3, 4 do
  local is_sound, parts = pcall(read, unpack(KEYS, first, first + 3))
  answers[#answers + 1] = is_sound and parts or {}
  if total > MOST_BYTES then break end
end
return answers
