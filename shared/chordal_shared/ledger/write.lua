-- Applies writes in order, each whole or not at all. `__init__.py` gives the design, and `write.py` builds them.
--
-- ARGV[1] is about the writer, and each further argument is a write, all as JSON. KEYS are the fleet's hash, the
-- writer's key, and then each write's keys, which it names by position. The script goes through these stages:
--
--   1. Refuse a writer from another epoch, after starting a new one if Redis has lost writes.
--   2. If the writer's serial number is not new, return the replies that it got before. Otherwise refuse a writer
--      that read under an earlier primary.
--   3. Check a write's guards. Redis does not roll a script back, so no command runs until all have passed.
--        {'same', key, fields, values}      the fields have these values, where '' means absent
--        {'absent', key}                    there is no such key
--        {'has', key, field, 1 or 0}        the field is there, or is not
--        {'scored', key, member, overdue}   the member is there and, if overdue is 1, its time has come
--        {'room', key, allowance, ...}      the allowance has room, as `allowances.lua` judges it
--        {'below', key, field, name, ...}   a sum of `sums.lua` is below this amount
--   4. Count the write. A full Redis refuses it here, unless the field that `exemption` names is there.
--   5. Run its commands. Each is one of `special` below, or a Redis command whose first argument is a key.
--   6. After stages 3 to 5 for every write, keep the replies with the serial number, and return them.
local ALL_KEYS, FLEET, WRITER = KEYS, KEYS[1], KEYS[2]
local call = redis.call
-- After these come the counts of writes that the writer knows to have been reached.
local about_writer = cjson.decode(ARGV[1])
local serial, epoch, term, now = unpack(about_writer, 1, 4)

if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local fleet = call('HMGET', FLEET, 'epoch', 'writes', 'term', 'gaps')
local ledger_epoch, writes = tonumber(fleet[1]) or 0, tonumber(fleet[2]) or 0
local ledger_term, gaps = fleet[3] or '', fleet[4]
-- The count keeps the sign that upgrade.lua gave it.
local sign = string.match(fleet[2] or '', '^%+?')

-- `terms.py` explains this. A server takes a new random id when it becomes a primary.
local primary = term and string.match(call('INFO', 'replication'), 'master_replid:(%x+)')
if primary and primary ~= string.sub(ledger_term, 1, #primary) then
  local first = writes + 1000000000 + tonumber(string.sub(primary, 1, 8), 16)
  gaps = string.sub(string.format('%.0f-%.0f ', writes, first) .. (gaps or ''), 1, 4000)
  writes, ledger_term = first, string.format('%s %.0f %.0f', primary, first, now)
  call('DEL', FLEET .. '\0') -- So that a full Redis allows it.
  call('HSET', FLEET, 'writes', string.format('%s%.0f', sign, writes), 'term', ledger_term, 'gaps', gaps)
end

local function was_lost(count)
  if count > writes or not gaps then return count > writes end
  for low, high in string.gmatch(gaps, '(%d+)-(%d+) ') do -- The latest comes first.
    if count > tonumber(low) then return count < tonumber(high) end
  end
end

for i = 5, #about_writer do
  if was_lost(about_writer[i]) then
    -- Redis was restored from a backup, or a failover lost writes. The new epoch accounts for every gap.
    ledger_epoch, gaps = math.max(ledger_epoch, epoch) + 1, false
    for j = i, #about_writer do writes = math.max(writes, about_writer[j]) end
    writes = writes + 1000000000
    call('HSET', FLEET, 'epoch', ledger_epoch, 'writes', string.format('%s%.0f', sign, writes))
    call('HDEL', FLEET, 'gaps')
  end
end
if epoch ~= ledger_epoch then
  return cjson.encode({{refused = 'epoch', epoch = ledger_epoch}})
end

local last = call('GET', WRITER)
if last then
  local last_serial, last_replies = string.match(last, '^(%d+) (.*)$')
  if tonumber(last_serial) >= serial then return last_replies end
end
if term and term ~= ledger_term then
  return cjson.encode({{refused = 'term', term = ledger_term}})
end

-- Those of the write that is being applied. Its stamp is its number, which no other write has.
local KEYS, reply, stamp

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

local special = {follow_up = follow_up}

-- The commands of `offers.lua`, which many calls of the script have no use for.
local offer_commands, save_offers
function special.offers(name, ...)
  if not offer_commands then
    local function answer(field, value) reply[field] = value end
    local prefix = string.sub(FLEET, 1, -#'fleet' - 1)
    offer_commands, save_offers = open_offers(prefix, now, report, answer, function() return stamp end)
  end
  offer_commands[name](...)
end

-- Those of `allowances.lua` and `sums.lua`. They report what they changed, which saves the writer a read.
function special.permits(shared, index, timers, run, ...)
  open_allowances(now, report).change(KEYS[shared], KEYS[index], KEYS[timers], KEYS[run], ...)
end

function special.add_to_sums(run, field, amounts)
  report('learnt', {field, open_sums(KEYS[run], field).add(amounts)})
end

function special.at(key, delay, members)
  local score, scored = string.format('%.0f', now + delay), {}
  for i = 1, #members do scored[2 * i - 1], scored[2 * i] = score, members[i] end
  call_in_bulk('ZADD', KEYS[key], scored)
end

function special.unschedule(key, members)
  call_in_bulk('ZREM', KEYS[key], members)
end

-- Puts a run in a list, with the time that it had in the list `from`, or else with the present time.
function special.enlist(from, to, directory, name, run)
  local submitted = from == 0 and now or call('ZSCORE', KEYS[from], run)
  if not submitted then return end
  if from > 0 then call('ZREM', KEYS[from], run) end
  call('ZADD', KEYS[to], submitted, run)
  call('HSET', KEYS[directory], name, math.max(now, tonumber(submitted)))
end

-- Adds to a counter under a label. Once there are `most` labels, each new one is counted under an empty one.
local known_labels = {}
function special.tally(counters, labels, most, label, counter, amount)
  if not known_labels[label] then
    local fits = call('SISMEMBER', KEYS[labels], label) == 1
      or (call('SCARD', KEYS[labels]) < most and call('SADD', KEYS[labels], label))
    known_labels[label] = fits and label or ''
  end
  call('HINCRBY', KEYS[counters], counter .. ' ' .. known_labels[label], amount)
end

-- Tallies the time since a member's score, in a histogram whose buckets grow fourfold from `least`.
function special.tally_age(counters, labels, most, label, counter, least, key, member)
  local since = call('ZSCORE', KEYS[key], member)
  if not since then return end
  local age, bound = math.max(now - since, 0), least
  while age > bound do bound = bound * 4 end
  special.tally(counters, labels, most, label, string.format('%s:%.0f', counter, bound), 1)
  special.tally(counters, labels, most, label, counter .. ':sum', string.format('%.0f', age))
end

-- Adds to a counter in the hash of the present second, whose name is `stem` and then the time.
function special.tally_second(stem, counter, amount, kept_for)
  local key = string.format('%s%.0f', stem, math.floor(now / 1000))
  call('HINCRBY', key, counter, amount)
  call('EXPIRE', key, kept_for)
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
    if as_timer then special.at(timers, delay, {task}) else follow_up(run, timers, task, delay) end
  end
end

-- Hands out due members and puts them off, so that other sweepers pass them by meanwhile.
function special.due(key, most, grace)
  for _, member in ipairs(call('ZRANGEBYSCORE', KEYS[key], '-inf', now, 'LIMIT', 0, most)) do
    call('ZADD', KEYS[key], now + grace, member)
    report('due', member)
  end
end

local function failed_guard(guards)
  for position = 1, #guards do
    local guard = guards[position]
    local kind, key = guard[1], KEYS[guard[2]]
    if kind == 'same' then
      local values, expected = call('HMGET', key, unpack(guard[3])), guard[4]
      for i = 1, #values do
        if (values[i] or '') ~= expected[i] then return position end
      end
    elseif kind == 'absent' then
      if call('EXISTS', key) == 1 then return position end
    elseif kind == 'has' then
      if call('HEXISTS', key, guard[3]) ~= guard[4] then return position end
    elseif kind == 'room' then
      if not open_allowances(now, report).has_room(key, unpack(guard, 3)) then return position end
    elseif kind == 'below' then
      if not open_sums(key, guard[3]).is_below(unpack(guard, 4)) then return position end
    else -- 'scored', and if asked, in the past
      local score = call('ZSCORE', key, guard[3])
      if not score or (guard[4] == 1 and tonumber(score) > now) then return position end
    end
  end
end

-- Redis refuses a script at its first change or not at all. When it is full, it still allows a removal.
local applied, full = 0, nil
local function count_write(exemption)
  stamp = string.format('%.0f', writes + 1)
  if applied == 0 and not full then
    local counted = redis.pcall('HSET', FLEET, 'writes', sign .. stamp)
    if type(counted) == 'table' then full = counted end
  end
  if full then
    if #exemption == 0 or call('HEXISTS', KEYS[exemption[1]], exemption[2]) == 0 then return false end
    call('DEL', WRITER)
    call('HSET', FLEET, 'writes', sign .. stamp)
  end
  writes, applied = writes + 1, applied + 1
  return true
end

local function apply(text)
  local first_key, key_count, guards, commands, exemption = unpack(cjson.decode(text))
  KEYS = {FLEET, WRITER}
  for i = 1, key_count do KEYS[i + 2] = ALL_KEYS[first_key + i] end
  local position = failed_guard(guards)
  if position then return {refused = 'guard', guard = position} end
  if #commands > 0 and not count_write(exemption) then return {refused = 'full'} end
  -- As text, since cjson keeps only 14 digits.
  reply = {now = now, writes = string.format('%.0f', writes)}
  for i = 1, #commands do
    local command = commands[i]
    local handler = special[command[1]]
    if handler then
      handler(unpack(command, 2))
    else
      command[2] = KEYS[command[2]]
      call(unpack(command))
    end
  end
  return reply
end

local replies = {}
for i = 2, #ARGV do
  -- A damaged key fails the one write that meets it.
  local is_done, outcome = pcall(apply, ARGV[i])
  if not is_done then
    outcome = {refused = 'error', error = type(outcome) == 'table' and outcome.err or tostring(outcome)}
  end
  replies[i - 1] = outcome
end
if save_offers then pcall(save_offers) end -- The writes stand, whatever becomes of their counts.
if applied == 0 then return full or cjson.encode(replies) end

if applied > 1 then call('HSET', FLEET, 'writes', sign .. string.format('%.0f', writes)) end
local encoded = cjson.encode(replies)
call('SET', WRITER, string.format('%.0f ', serial) .. encoded, 'EX', 7 * 86400)
return encoded
