-- Counts permits under a limit, and keeps those who wait for one in order. It is a part of the script
-- `write`, and `model/permits.py` has its records. An allowance and its permits are fields of the shared hash.
-- So is the state of its waiting list, apart from it, since a worker of ledger 1 may rewrite the allowance.
--
-- The index is one sorted set, in text order. It lists a permit that is held as 'h' and its field. It lists one
-- that waits as its priority, its allowance, its round, its serial number and the rest of its field. Waiters that
-- name the same line get one round each, so lines take turns. Priorities take turns too, as in TURNS.
local function open_allowances(now, report)
  local call, time = redis.call, now / 1000
  local TURNS, MOST_GRANTED, BUCKETS_IN_A_PERIOD = {1, 2, 1, 1, 2, 1, 3, 1, 2, 1, 1, 2}, 256, 100
  local shared, index, name, allowance, list
  -- Permits are read together by `preload`, and written together by `save_permits`. A text of false stands for none.
  local texts, changed, is_held = {}, {}, {}

  local function load(key, field)
    local stored = cjson.decode(call('HGET', key, field) or '{}')
    shared, name = key, field
    allowance = {
      held = stored.held or 0, uncounted = stored.uncounted or 0, spent = {},
      waiting = stored.waiting or 0, served = stored.served,
      paused_until = (stored.paused_until or 0) > time and stored.paused_until or nil,
    }
    allowance.used = allowance.uncounted
    for _, bucket in ipairs(stored.spent or {}) do
      if bucket[1] > time then
        table.insert(allowance.spent, bucket)
        allowance.used = allowance.used + bucket[2]
      end
    end
  end

  local function waiters()
    return list.lengths[1] + list.lengths[2] + list.lengths[3]
  end

  local function preload(fields)
    for i, text in ipairs(call_in_bulk('HMGET', shared, fields)) do texts[fields[i]] = text end
  end

  local function read(field)
    if texts[field] == nil then texts[field] = call('HGET', shared, field) end
    return texts[field] and cjson.decode(texts[field])
  end

  local function put(field, text)
    texts[field] = text
    changed[#changed + 1] = field
  end

  local function save_permits()
    local stored, removed, listed, unlisted = {}, {}, {}, {}
    for _, field in ipairs(changed) do
      if texts[field] then
        stored[#stored + 1], stored[#stored + 2] = field, texts[field]
      else
        removed[#removed + 1] = field
      end
      if is_held[field] then
        listed[#listed + 1], listed[#listed + 2] = '0', 'h' .. field
      elseif is_held[field] == false then
        unlisted[#unlisted + 1] = 'h' .. field
      end
    end
    call_in_bulk('HSET', shared, stored)
    call_in_bulk('HDEL', shared, removed)
    call_in_bulk('ZADD', index, listed)
    call_in_bulk('ZREM', index, unlisted)
  end

  local function weight_of(permit)
    return permit.terms.rate and (permit.weight or 1) or 0
  end

  local function reserve(weight)
    allowance.uncounted, allowance.used = allowance.uncounted + weight, allowance.used + weight
  end

  -- Starts close together share the latest one's time, so that the record does not grow with the rate.
  local function spend(permit, weight, at)
    local per, last = permit.terms.per or 1, allowance.spent[#allowance.spent]
    local ends, size = math.ceil((at + per) * 1000 + 1) / 1000, per / BUCKETS_IN_A_PERIOD
    if weight <= 0 or ends <= time then return end
    if last and (ends < last[1] or math.floor(ends / size) == math.floor(last[1] / size)) then
      last[1], last[2] = math.max(ends, last[1]), last[2] + weight
    else
      table.insert(allowance.spent, {ends, weight})
    end
    allowance.used = allowance.used + weight
  end

  local function refund(permit, weight)
    local ends = permit.counted_at + (permit.terms.per or 1)
    for _, bucket in ipairs(ends > time and allowance.spent or {}) do
      if bucket[1] >= ends then
        weight = math.min(weight, bucket[2])
        bucket[2], allowance.used = bucket[2] - weight, allowance.used - weight
        return
      end
    end
  end

  local function leave_line(permit)
    if not permit.place then return end
    call('ZREM', index, permit.place)
    list.lengths[permit.priority] = list.lengths[permit.priority] - 1
    if permit.line and tonumber(call('HGET', shared, permit.line)) == permit.round then
      call('HDEL', shared, permit.line)
    end
  end

  local action = {}

  function action.take(field, text, weight)
    put(field, text)
    is_held[field], allowance.held = true, allowance.held + 1
    reserve(weight)
  end

  function action.wait(field, text, priority, line)
    local permit, round = cjson.decode(text), list.rounds[priority]
    if not permit.urgent then
      permit.line = name .. '>' .. priority .. line
      round = math.max(round, tonumber(call('HGET', shared, permit.line)) or 0) + 1
      call('HSET', shared, permit.line, round)
    end
    list.serial, list.lengths[priority] = list.serial + 1, list.lengths[priority] + 1
    local position = string.format('%013.0f%013.0f', round, list.serial)
    permit.priority, permit.round = priority, round
    permit.place = priority .. name .. position .. string.sub(field, #name + 1)
    put(field, cjson.encode(permit))
    call('ZADD', index, 0, permit.place)
  end

  -- Its step has started by now, so its weight ceases to count in one period.
  function action.count(field)
    local permit = read(field)
    if permit and permit.stage == 'granted' and permit.terms.rate then
      reserve(-weight_of(permit))
      spend(permit, weight_of(permit), time)
      permit.stage, permit.counted_at = 'counted', time
      put(field, cjson.encode(permit))
    end
  end

  -- `ran` is for how many seconds its step ran, and `used` is its true weight. Each is -1 if it is not known.
  function action.give_back(field, started, ran, used)
    local permit = read(field)
    if not permit then return end
    put(field, false)
    if not permit.stage then return leave_line(permit) end
    is_held[field], allowance.held = false, allowance.held - 1
    local weight = weight_of(permit)
    if used < 0 or not permit.terms.rate then used = weight end
    if permit.stage == 'granted' then
      reserve(-weight)
      if started then spend(permit, used, time) end
    elseif ran >= 0 and time - ran > permit.counted_at then
      spend(permit, used, time - ran) -- Its slot was held up, and began the step after it was counted.
    elseif used < weight then
      refund(permit, weight - used)
    else
      spend(permit, used - weight, time)
    end
  end

  function action.pause(seconds)
    allowance.paused_until = math.max(allowance.paused_until or 0, math.ceil(now + seconds * 1000 + 1) / 1000)
  end

  function action.look() end

  -- Ledger 1 kept waiters in five lists, of which the allowance had `served` so many items.
  local function migrate_lists()
    local lengths = call('HMGET', shared, name .. '|0', name .. '|1', name .. '|2', name .. '|3', name .. '|4')
    for lane, priority in ipairs({1, 2, 2, 2, 3}) do
      local old = name .. '|' .. (lane - 1)
      for position = (allowance.served or {0, 0, 0, 0, 0})[lane] + 1, tonumber(lengths[lane]) or 0 do
        local field = cjson.decode(call('HGET', shared, old .. ':' .. position))
        local text = call('HGET', shared, field)
        if text then action.wait(field, text, priority, cjson.decode(text).run) end
        call('HDEL', shared, old .. ':' .. position)
      end
      if lengths[lane] then call('HDEL', shared, old) end
    end
    allowance.served = nil
  end

  -- When the permit next fits: 0 if it does now, and nothing if time alone will not make room.
  local function fits_at(permit)
    local terms, at = permit.terms, allowance.paused_until or 0
    if terms.concurrency and allowance.held >= terms.concurrency then return end
    local excess = terms.rate and allowance.used + weight_of(permit) - terms.rate or 0
    for _, bucket in ipairs(allowance.spent) do
      if excess <= 0 then break end
      excess, at = excess - bucket[2], math.max(at, bucket[1])
    end
    if excess <= 0 then return at end
  end

  -- Grants permits while there is room. Returns when to look again, which is 0 for at once.
  local function grant(tell)
    for _ = 1, MOST_GRANTED do
      if waiters() == 0 then return end
      local turn = list.turn % #TURNS
      while list.lengths[TURNS[turn + 1]] == 0 do turn = (turn + 1) % #TURNS end
      local priority = TURNS[turn + 1]
      local prefix = priority .. name
      local place = call('ZRANGEBYLEX', index, '[' .. prefix .. '0', '(' .. prefix .. ':', 'LIMIT', 0, 1)[1]
      local field = name .. string.sub(place, #prefix + 27)
      local permit = read(field)
      if permit then
        local at = fits_at(permit)
        if at ~= 0 then return at end
        leave_line(permit)
        list.turn, list.rounds[priority] = turn + 1, permit.round
        permit.stage, permit.place, permit.line, permit.round, permit.priority = 'granted'
        action.take(field, cjson.encode(permit), weight_of(permit))
        tell(permit, field)
      else -- A worker of ledger 1 has withdrawn it.
        leave_line({place = place, priority = priority})
      end
    end
    return 0
  end

  -- Stores the allowance, and tells the writer roughly how it stands. Returns when it can be forgotten.
  local function save()
    local a, last = allowance, allowance.spent[#allowance.spent]
    local forgotten_at = math.max(a.paused_until or 0, last and last[1] or 0)
    a.waiting = waiters()
    if a.waiting > 0 then
      call('HSET', shared, name .. '>', cjson.encode(list))
    elseif list.serial > 0 then
      call('HDEL', shared, name .. '>')
    end
    local is_idle = a.held == 0 and a.waiting == 0
    local summary = {held = a.held, uncounted = a.used, waiting = a.waiting, paused_until = a.paused_until}
    report('learnt', {name, cjson.encode(summary)})
    a.used, a.spent = nil, last and a.spent
    if is_idle and forgotten_at == 0 then
      call('HDEL', shared, name)
    else
      call('HSET', shared, name, cjson.encode(a))
    end
    return is_idle and forgotten_at > 0 and forgotten_at or nil
  end

  local exported = {}

  function exported.has_room(key, field, takes, most_held, most_used)
    load(key, field)
    if allowance.paused_until then return false end
    return not takes or (allowance.waiting == 0 and allowance.held <= most_held and allowance.used <= most_used)
  end

  -- `look_again` is the allowance's timer, and `accept` names the task that tells a run of its permit.
  function exported.change(key, index_key, timers, run_key, run, field, look_again, accept, grace, actions)
    local function follow_up(task)
      call('ZADD', timers, now + grace, task)
      report('chores', task)
    end
    index = index_key
    load(key, field)
    local wanted = {name .. '>'}
    for _, each in ipairs(actions) do
      if each[1] == 'give_back' or each[1] == 'count' then wanted[#wanted + 1] = each[2] end
    end
    preload(wanted)
    list = read(name .. '>') or {lengths = {0, 0, 0}, rounds = {0, 0, 0}, turn = 0, serial = 0}
    migrate_lists()
    for _, each in ipairs(actions) do action[each[1]](unpack(each, 2)) end
    local due = grant(function(permit, permit_field)
      follow_up(cjson.encode({permit.run, accept, {permit.operation, permit_field, permit.urgent or false}}))
      if permit.run == run then -- That saves the writer a read.
        report('learnt', {permit.operation, call('HGET', run_key, permit.operation) or ''})
      end
    end)
    save_permits()
    due = save() or due
    if due == 0 then
      follow_up(look_again)
    elseif due then
      call('ZADD', timers, math.ceil(due * 1000) + 1, look_again)
    else
      call('ZREM', timers, look_again)
    end
  end

  return exported
end
