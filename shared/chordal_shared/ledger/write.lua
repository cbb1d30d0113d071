-- Applies one write, whole or not at all. `__init__.py` gives the design, and `write.py` builds the request.
--
-- KEYS are the fleet's hash, the writer's key, and then every key that the request names by its position.
-- ARGV[1] is the request, as JSON. The script goes through these stages:
--
--   1. Refuse a writer from another epoch, after starting a new one if Redis has been restored.
--   2. If the writer's serial number is not new, return the reply that it got before.
--   3. Check the guards. Redis does not roll a script back, so no command runs until all have passed.
--        {'same', key, fields, values}      the fields have these values, where '' means absent
--        {'has', key, field, 1 or 0}        the field is there, or is not
--        {'scored', key, member, overdue}   the member is there and, if overdue is 1, its time has come
--   4. Count the write. A full Redis refuses it here, unless the field that `exemption` names is there.
--   5. Run the commands. Each is one of `special` below, or a Redis command whose first argument is a key.
--   6. Keep the reply with the serial number, and return it.
local FLEET, WRITER = KEYS[1], KEYS[2]
local call = redis.call
local serial, epoch, seen, now, guards, commands, exemption = unpack(cjson.decode(ARGV[1]))

local fleet = call('HMGET', FLEET, 'epoch', 'writes')
local ledger_epoch, writes = tonumber(fleet[1]) or 0, tonumber(fleet[2]) or 0
-- The count keeps the sign that upgrade.lua gave it.
local sign = string.match(fleet[2] or '', '^%+?')
if seen > writes then
  -- The writer remembers more than the ledger does: Redis was restored from a backup.
  ledger_epoch = math.max(ledger_epoch, epoch) + 1
  call('HSET', FLEET, 'epoch', ledger_epoch, 'writes', string.format('%s%.0f', sign, seen + 1000000000))
end
if epoch ~= ledger_epoch then
  return cjson.encode({refused = 'epoch', epoch = ledger_epoch})
end

local last = call('GET', WRITER)
if last then
  local last_serial, last_reply = string.match(last, '^(%d+) (.*)$')
  if tonumber(last_serial) >= serial then return last_reply end
end

if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

for position, guard in ipairs(guards) do
  local kind, key, passed = guard[1], KEYS[guard[2]], true
  if kind == 'same' then
    local expected = guard[4]
    for i, value in ipairs(call('HMGET', key, unpack(guard[3]))) do
      if (value or '') ~= expected[i] then passed = false end
    end
  elseif kind == 'has' then
    passed = call('HEXISTS', key, guard[3]) == guard[4]
  else -- 'scored', and if asked, in the past
    local score = call('ZSCORE', key, guard[3])
    passed = score and (guard[4] == 0 or tonumber(score) <= now)
  end
  if not passed then return cjson.encode({refused = 'guard', guard = position}) end
end
if #commands == 0 then return cjson.encode({now = now, writes = writes}) end

-- Redis refuses a script at its first write or not at all. When it is full, it still allows a removal.
writes = writes + 1
local stamp = string.format('%.0f', writes)
local counted = redis.pcall('HSET', FLEET, 'writes', sign .. stamp)
if type(counted) == 'table' then
  if #exemption == 0 or call('HEXISTS', KEYS[exemption[1]], exemption[2]) == 0 then return counted end
  call('DEL', WRITER)
  call('HSET', FLEET, 'writes', sign .. stamp)
end
local reply = {now = now, writes = writes}

local function report(name, value)
  reply[name] = reply[name] or {}
  table.insert(reply[name], value)
end

local function follow_up(run, timers, task, grace)
  local entry = task .. stamp
  if call('ZADD', KEYS[timers], now + grace, entry) == 1 then
    if run > 0 and call('EXISTS', KEYS[run]) == 1 then call('HINCRBY', KEYS[run], '=chores', 1) end
    report('chores', entry)
  end
end

-- Notes that every message sent before this one has left the broker.
local function received(sent, id, passed, lane)
  local sent_at = call('ZSCORE', KEYS[sent], id)
  if sent_at then
    call('ZREM', KEYS[sent], id)
    -- A fraction marks a message sent twice, and nobody knows which copy this is.
    if sent_at % 1 == 0 then call('HSET', KEYS[passed], lane, sent_at) end
  end
end

local function take(id, offers, assignments, leases, load, slot, lease)
  local offer = call('HGET', KEYS[offers], id)
  if offer then
    call('HDEL', KEYS[offers], id)
    call('SREM', KEYS[load], id)
    for i = 1, tonumber(string.match(id, '%+(%d+)$')) or 0 do
      call('SREM', KEYS[load], string.sub(id, 1, 12) .. i)
    end
    call('SADD', KEYS[load], slot)
    call('HSET', KEYS[assignments], slot, offer)
    call('ZADD', KEYS[leases], now + lease, slot)
    reply.taken = offer
  end
end

local special = {follow_up = follow_up, received = received, take = take}

function special.at(key, delay, member)
  call('ZADD', KEYS[key], now + delay, member)
end

function special.log(key, rest)
  call('RPUSH', KEYS[key], string.format('[%.0f,', now) .. rest)
end

function special.append(run, list, value)
  call('HSET', KEYS[run], list .. ':' .. call('HINCRBY', KEYS[run], list, 1), value)
end

function special.count(run, field, amount, threshold, timers, task, delay, as_timer)
  local count = call('HINCRBY', KEYS[run], field, amount)
  report('counts', {field, count})
  if threshold > 0 and count >= threshold then
    if as_timer then special.at(timers, delay, task) else follow_up(run, timers, task, delay) end
  end
end

function special.take_pooled(pool, ...)
  reply.asked_pool = true
  local first = call('ZPOPMIN', KEYS[pool])[1]
  if first then take(first, ...) end
end

-- One idle slot may wait for more work, unless the broker has some for it.
function special.become_idle_waiter(waiter, wake_up, lane, wait, ...)
  if reply.taken then return end
  for _, messages in ipairs({...}) do
    if call('EXISTS', KEYS[messages]) == 1 then return end
  end
  if call('SET', KEYS[waiter], lane, 'NX', 'PX', wait) then
    call('DEL', KEYS[wake_up])
    reply.linger = true
  end
end

-- Sees to it that a slot will come for the pool: the idle waiter, or else up to `most` messages.
function special.wake(pool, wakes, waiter, wake_up, lane, most)
  local wanted = call('ZCARD', KEYS[pool])
  local waiting = not reply.linger and call('GETDEL', KEYS[waiter])
  if waiting then
    call('RPUSH', KEYS[wake_up], 1)
    if waiting == lane then wanted = wanted - 1 end
  end
  for i = call('ZCARD', KEYS[wakes]) + 1, math.min(wanted, most) do
    local id = string.format('wake-%.0f-%s-%d', now, stamp, #(reply.wakes or {}))
    call('ZADD', KEYS[wakes], now, id)
    report('wakes', {lane, id})
  end
end

-- Hands out due members and puts them off, so that other sweepers pass them by meanwhile.
function special.due(key, most, grace)
  for _, member in ipairs(call('ZRANGEBYSCORE', KEYS[key], '-inf', now, 'LIMIT', 0, most)) do
    call('ZADD', KEYS[key], now + grace, member)
    report('due', member)
  end
end

for _, command in ipairs(commands) do
  local handler = special[command[1]]
  if handler then
    handler(unpack(command, 2))
  else
    command[2] = KEYS[command[2]]
    call(unpack(command))
  end
end

local encoded = cjson.encode(reply)
call('SET', WRITER, string.format('%.0f ', serial) .. encoded, 'EX', 7 * 86400)
return encoded
