-- Takes a ledger of format 1 to format 2. A process that reads only format 1 and is already connected
-- begins each write with HINCRBY on this count, which Redis refuses once the count has a plus sign.
local FLEET = KEYS[1]
local format, writes = unpack(redis.call('HMGET', FLEET, 'format', 'writes'))
if format == '1' or not format then
  redis.call('HSET', FLEET, 'format', '2', 'writes', '+' .. (writes or 0))
end
