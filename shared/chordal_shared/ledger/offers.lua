-- The commands by which offers wait, are taken and become assignments. `offers.py` gives the design.
--
-- Here an offer is a table: lane, group, run, kind, id, steps, and its stored text once that has been read.
-- `keys.py` describes the keys, which are named from the namespace's prefix.
local function open_offers(prefix, now, report, answer, get_stamp)
  local call = redis.call
  local OFFERS, LEASES = prefix .. 'offers', prefix .. 'leases'
  local BLOCKING, OVERLAPPING, UNKNOWN = 'b', 'o', 'u'
  local PATIENCE = 25 -- A message that has waited for this many milliseconds shows that no slot is idle.
  local MOST_WAKES, MOST_TAKEN, BATCH_MICROSECONDS, SPENT_KEPT_FOR = 4, 128, 50000, 86400
  -- A run's offers are taken in this order: pooled ones, those with a message, and those that were put off.
  -- Those that go on with begun items come before all of these, in the same order, with ranks below zero.
  local POOLED, SENT, RANKS, RANK = 0, 1, 3, 1e13
  local SLOT = 100 -- What a whole slot weighs.
  local opened_shares, lone_batches = nil, {}
  local listed, fully_woken, overlapping, workers, added, wakes_made = {}, {}, {}, {}, 0, 0
  local commands = {}

  local function shares()
    opened_shares = opened_shares or open_shares(prefix, now, SLOT)
    return opened_shares
  end

  local function is_heavy(kind) return #kind > 1 end
  local function whole_queue(lane) return string.match(lane, '^[^~|]*') end
  local function load(lane) return prefix .. 'load:' .. whole_queue(lane) end
  local function sent(lane) return prefix .. 'sent:' .. lane end
  local function pool(lane, kind) return prefix .. (is_heavy(kind) and 'heavy:' or 'pool:') .. lane end
  local function is_young(offer) return now - offer.order % RANK < PATIENCE end
  local function has_message(offer) return math.floor(offer.order / RANK) % RANKS == SENT end
  local function is_begun(offer) return offer.is_begun or (offer.order or 0) < 0 end

  local function reservations(worker)
    workers[worker] = workers[worker] or open_reservations(prefix, now, shares(), worker)
    return workers[worker]
  end

  local function worker_of(slot) return string.match(slot, '^(.*):') or slot end

  local function count_overlapping(lane, change)
    local queue = whole_queue(lane)
    overlapping[queue] = (overlapping[queue] or 0) + change
  end

  -- An id that ends in +N stands for N further members of the load, until it is taken.
  local function count_put_off(command, offer)
    local members, start = {}, string.sub(offer.id, 1, 12)
    for i = 1, tonumber(string.match(offer.id, '%+(%d+)$')) or 0 do members[i] = start .. i end
    if members[1] then call(command, load(offer.lane), unpack(members)) end
  end

  local function find(id)
    local text = call('HGET', OFFERS, id)
    if not text then return nil end
    local stored = cjson.decode(text)
    return {
      lane = string.format('%s|%d', stored.line[1], stored.line[2]), group = stored.group, run = stored.run,
      kind = stored.kind or BLOCKING, id = id, steps = #stored.tickets, is_begun = stored.is_begun, text = text
    }
  end

  -- A quick batch that is all the work in its lane has no turn to wait for, and is spared the cost of a share. It
  -- is kept in lone:LANE until it is released, or other work comes. Returns it, or false.
  local function lone(lane)
    if lone_batches[lane] == nil then
      local text = call('GET', prefix .. 'lone:' .. lane)
      lone_batches[lane] = text and cjson.decode(text)
    end
    return lone_batches[lane]
  end

  local function set_lone(lane, offer)
    lone_batches[lane] = offer
    local key = prefix .. 'lone:' .. lane
    if offer then call('SET', key, cjson.encode(offer)) else call('DEL', key) end
  end

  local function give_lone_a_share(lane)
    local offer = lone(lane)
    if not offer then return end
    set_lone(lane, false)
    if offer.is_taken then shares().occupy(offer, SLOT, 1) else shares().add(offer, offer.order) end
  end

  local function take_lone(offer)
    offer.is_taken = true
    set_lone(offer.lane, offer)
    offer.text = call('HGET', OFFERS, offer.id)
    if not offer.text then return set_lone(offer.lane, false) end -- A worker of 0.1.0 took it.
    call('ZREM', pool(offer.lane, BLOCKING), offer.id)
    return offer
  end

  -- Sees to it that slots will come for the pool: the idle waiter, or else a few messages.
  -- Heavy offers may fit nowhere for now, so they count only as `heavy` says.
  local function wake(lane, heavy, is_waiter)
    if fully_woken[lane] and heavy <= MOST_WAKES then return end
    local queue, wakes = string.match(lane, '^[^|]*'), prefix .. 'wakes:' .. lane
    local wanted = call('ZCARD', pool(lane, BLOCKING)) + heavy
    local waiter = not is_waiter and call('GETDEL', prefix .. 'lingerer:' .. queue)
    if waiter then
      call('RPUSH', prefix .. 'nudge:' .. queue, 1)
      if waiter == lane then wanted = wanted - 1 end
    end
    if wanted <= 0 then return end
    for _ = call('ZCARD', wakes) + 1, math.min(wanted, math.max(MOST_WAKES, heavy)) do
      wakes_made = wakes_made + 1
      local id = string.format('wake-%.0f-%s-%d', now, get_stamp(), wakes_made)
      call('ZADD', wakes, now, id)
      report('wakes', {lane, id})
    end
    fully_woken[lane] = wanted >= MOST_WAKES and not is_waiter
  end

  -- Notes that every message sent before this one has left the broker, and returns when it was sent.
  local function received(key, id, lane)
    local sent_at = call('ZSCORE', key, id)
    if not sent_at then return nil end
    call('ZREM', key, id)
    -- A fraction marks a message sent twice, and nobody knows which copy this is.
    if sent_at % 1 == 0 then call('HSET', prefix .. 'passed', lane, sent_at) end
    return tonumber(sent_at)
  end

  -- Takes an offer out of the lists in which it waits. A message that is on its way will find it `spent`.
  local function unlist(offer)
    if offer.group then shares().remove(offer) end
    if offer.is_delivered or call('ZREM', pool(offer.lane, offer.kind), offer.id) == 1 then return end
    if call('ZREM', sent(offer.lane), offer.id) == 1 and string.find(offer.text or '', '"chord":', 1, true) then
      call('SET', prefix .. 'spent:' .. offer.id, offer.kind, 'EX', SPENT_KEPT_FOR)
    end
  end

  local function move_to_pool(offer, since)
    call('ZADD', pool(offer.lane, offer.kind), 'NX', since, offer.id)
    if offer.group then shares().add(offer, (is_begun(offer) and POOLED - RANKS or POOLED) * RANK + since) end
  end

  -- The pool's oldest offer. Those of 0.1.0 have no group, and are found only in this way.
  local function oldest(lane, not_after)
    local first = call('ZRANGE', pool(lane, BLOCKING), 0, 0, 'WITHSCORES')
    if not first[1] or tonumber(first[2]) > not_after then return nil end
    local offer = find(first[1])
    if not offer then call('ZREM', pool(lane, BLOCKING), first[1]) end
    return offer
  end

  -- Of the offers that `accepts` lets a slot take, the one whose turn it is.
  local function next_offer(lane, accepts)
    for _ = 1, MOST_TAKEN do
      local best
      for kind in pairs(shares().kinds(lane)) do
        local first = accepts(lane, kind) and shares().first(lane, kind)
        if first and (not best or shares().precedes(first, best)) then best = first end
      end
      if not best then return nil end
      best.text = call('HGET', OFFERS, best.id)
      if best.text then return best end
      unlist(best) -- A worker of 0.1.0 took it.
    end
  end

  -- Whether an idle slot would have taken it by now.
  local function is_left_over(offer)
    if not is_young(offer) then return true end
    return call('ZRANGEBYSCORE', prefix .. 'wakes:' .. offer.lane, '-inf', now - PATIENCE, 'LIMIT', 0, 1)[1] ~= nil
  end

  -- What a slot that asks the pool gets. It leaves an offer to its own message, or to an idle slot, if it can.
  local function from_pool(lane, accepts, is_busy)
    local offer = lone(lane)
    if offer and not offer.is_taken then
      local may_take = accepts(lane, BLOCKING) and (not is_busy or is_left_over(offer))
      return may_take and take_lone(offer)
    end
    if not is_busy and call('EXISTS', pool(lane, BLOCKING), pool(lane, 'heavy')) == 0 then return nil end
    offer = next_offer(lane, accepts)
    if is_busy then return offer and is_left_over(offer) and offer end
    if offer and not (has_message(offer) and is_young(offer)) then return offer end
    offer = oldest(lane, now)
    return offer and accepts(lane, offer.kind) and offer
  end

  -- What the message of an offer brings: that offer, unless slots are scarce and it is another's turn.
  local function from_message(own, sent_at, accepts)
    local is_accepted, is_prompt = accepts(own.lane, own.kind), sent_at and now - sent_at < PATIENCE
    if is_accepted and (is_prompt or not own.group) then return own end
    local due = next_offer(own.lane, accepts)
    local is_alike = due and due.run == own.run and (due.kind == own.kind or not is_heavy(due.kind))
    is_alike = is_alike and (is_begun(own) or not is_begun(due))
    if is_accepted and (not due or is_alike) then return own end
    move_to_pool(own, math.floor(sent_at or now))
    return not is_prompt and due
  end

  -- Leaves in the pool all but the first `most` steps of an offer.
  local function split(offer, most)
    local stored, first, rest = cjson.decode(offer.text), {}, {}
    for i, ticket in ipairs(stored.tickets) do table.insert(i <= most and first or rest, ticket) end
    stored.tickets = first
    offer.text = cjson.encode(stored)
    stored.tickets, stored.pooled, stored.chord = rest, true, nil
    call('HSET', OFFERS, offer.id, cjson.encode(stored))
    offer.steps = #rest
    move_to_pool(offer, math.floor(offer.order and offer.order % RANK or now))
    offer.steps, offer.name = most, offer.id .. '-' .. #rest
  end

  local function occupy(offer, weight)
    if offer.group then shares().occupy(offer, weight, offer.kind == OVERLAPPING and offer.steps or 1) end
  end

  -- Takes overlapping offers, each in its turn, until they have `room` steps.
  local function take_overlapping(offer, room, is_busy)
    local taken = {}
    local function accepts(_, kind) return kind == OVERLAPPING or (kind == UNKNOWN and is_busy) end
    while offer do
      unlist(offer)
      if offer.kind == OVERLAPPING and offer.steps > room then split(offer, room) end
      occupy(offer, offer.kind == OVERLAPPING and offer.steps or 1)
      table.insert(taken, offer)
      room = room - offer.steps
      local goes_on = room > 0 and #taken < MOST_TAKEN and not offer.is_delivered
      offer = goes_on and from_pool(offer.lane, accepts, is_busy)
    end
    return taken, 1
  end

  local function cost_of(offer)
    return offer.text and tonumber(string.match(offer.text, ',"cost":(%d+)'))
  end

  -- Takes one offer or, if it is a quick batch, also those of its group's next runs, which then share the slot.
  local function take_blocking(first, most)
    local taken, cost = {first}, most > 1 and first.group and cost_of(first)
    unlist(first)
    most = cost and math.min(most - 1, math.floor(call('ZCARD', pool(first.lane, BLOCKING)) / 2)) or 0
    if most > 0 then
      for offer in shares().next_in_group(first, most) do
        offer.text = call('HGET', OFFERS, offer.id)
        cost = cost + (cost_of(offer) or BATCH_MICROSECONDS)
        if cost > BATCH_MICROSECONDS then break end
        unlist(offer)
        table.insert(taken, offer)
      end
    end
    local weight = math.ceil(SLOT / #taken)
    for _, offer in ipairs(taken) do occupy(offer, weight) end
    return taken, weight
  end

  -- An assignment's name ends in what it weighs, unless that is the number of its overlapping steps.
  local function assign(slot, lease, taken, weight)
    local fields, ids = {}, {}
    for _, offer in ipairs(taken) do
      local name = (offer.name or offer.id) .. '*' .. weight
      if not offer.name then table.insert(ids, offer.id) end
      if is_heavy(offer.kind) then reservations(worker_of(slot)).add(name, offer.lane, offer.kind) end
      count_put_off('SREM', offer)
      table.insert(fields, name)
      table.insert(fields, offer.text)
      report('taken', {name, offer.text})
    end
    if ids[1] then call('HDEL', OFFERS, unpack(ids)) end
    call('HSET', prefix .. 'hands:' .. slot, unpack(fields))
    call('ZADD', LEASES, now + lease, slot)
  end

  -- One idle slot of a queue may wait for more work, unless the broker has some for it.
  local function become_idle_waiter(lane, wait, messages)
    local queue = string.match(lane, '^[^|]*')
    if call('EXISTS', unpack(messages)) > 0 then return false end
    if not call('SET', prefix .. 'lingerer:' .. queue, lane, 'NX', 'PX', wait) then return false end
    call('DEL', prefix .. 'nudge:' .. queue)
    fully_woken = {}
    return true
  end

  function commands.offer(lane, group, run, kind, id, steps, rank, is_quick, text)
    local offer = {lane = lane, group = group, run = run, kind = kind, id = id, steps = steps}
    call('HSET', OFFERS, id, text)
    call('ZADD', rank % RANKS == SENT and sent(lane) or pool(lane, kind), now, id)
    added = added + 1
    if is_quick and not opened_shares and not lone(lane) and call('HEXISTS', prefix .. 'shares', lane) == 0 then
      offer.order = now
      set_lone(lane, offer)
    else
      give_lone_a_share(lane)
      shares().add(offer, rank * RANK + now + added / 256)
    end
    if kind == OVERLAPPING then
      count_overlapping(lane, steps)
    else
      call('SADD', load(lane), id)
      count_put_off('SADD', offer)
    end
  end

  function commands.wake(lane, heavy)
    if not listed[lane] then listed[lane] = call('SADD', prefix .. 'lines', lane) end
    wake(lane, math.min(heavy, MOST_WAKES))
  end

  -- Sends `count` messages if the worker has room for a heavy offer, so that one of them reaches it.
  function commands.wake_for_heavy(lane, worker, cpus, memory, count)
    for kind in pairs(shares().kinds(lane)) do
      if is_heavy(kind) and reservations(worker).admit(lane, kind, cpus, memory) then return wake(lane, count) end
    end
  end

  function commands.take(slot, lease, room, lanes, message, is_for_pool, wait, messages)
    local takes_blocking, most_overlapping, most_batches, is_busy, cpus, memory = unpack(room)
    local function accepts(lane, kind)
      if kind == OVERLAPPING then return most_overlapping > 0 end
      if not takes_blocking then return kind == UNKNOWN and most_overlapping > 0 end
      return not is_heavy(kind) or reservations(worker_of(slot)).admit(lane, kind, cpus, memory)
    end
    local lane, offer, must_wake = lanes[1], nil, message ~= '' or not is_busy
    if is_for_pool then
      answer('asked_pool', true)
      if message ~= '' then
        received(prefix .. 'wakes:' .. lane, message, lane)
        fully_woken[lane] = false
        offer = takes_blocking and oldest(lane, now - PATIENCE)
        if offer and offer.group then offer = nil end
      end
      for _, each in ipairs(lanes) do offer = offer or from_pool(each, accepts, is_busy) end
    else
      local sent_at, own = received(sent(lane), message, lane), find(message)
      if own and own.lane == lane then
        answer('is_first_copy', true)
        own.is_delivered = sent_at ~= nil
        offer = from_message(own, sent_at, accepts)
        must_wake = offer ~= own or own.kind == OVERLAPPING
      else
        local spent_kind = call('GETDEL', prefix .. 'spent:' .. message)
        answer('is_first_copy', spent_kind ~= false)
        -- No join waits for an overlapping member's task, so it may bring other work in place of its own.
        offer = spent_kind == OVERLAPPING and from_pool(lane, accepts, true)
        if not offer then return end
      end
    end
    if offer and offer.is_taken then
      assign(slot, lease, {offer}, SLOT)
    elseif offer and (offer.kind == OVERLAPPING or not takes_blocking) then
      assign(slot, lease, take_overlapping(offer, most_overlapping, is_busy))
    elseif offer then
      assign(slot, lease, take_blocking(offer, most_batches))
    elseif wait > 0 and become_idle_waiter(lane, wait, messages) then
      answer('linger', true)
      return wake(lane, 0, true)
    end
    if offer and is_heavy(offer.kind) then
      wake(offer.lane, call('EXISTS', pool(offer.lane, offer.kind)))
    elseif must_wake then
      wake(offer and offer.lane or lane, 0)
    end
  end

  -- Makes an assignment of work that was never offered.
  function commands.begin(slot, lease, name, text, lane, group, run, id)
    call('HSET', prefix .. 'hands:' .. slot, name, text)
    call('ZADD', LEASES, now + lease, slot)
    call('SADD', load(lane), id)
    give_lone_a_share(lane)
    shares().occupy({lane = lane, group = group, run = run}, SLOT, 1)
  end

  -- Records the steps that an overlapping assignment has left. With no text, it is released.
  function commands.hold_overlapping(slot, name, lane, group, run, steps, text)
    local key = prefix .. 'hands:' .. slot
    local before = call('HGET', key, name)
    if not before then return end
    local change = steps - #cjson.decode(before).tickets
    shares().occupy({lane = lane, group = group, run = run}, change, change)
    count_overlapping(lane, change)
    if text then call('HSET', key, name, text) else call('HDEL', key, name) end
  end

  function commands.release(slot, name, lane, group, run, kind, id)
    local key = prefix .. 'hands:' .. slot
    if kind == OVERLAPPING then
      commands.hold_overlapping(slot, name, lane, group, run, 0)
    elseif call('HDEL', key, name) == 1 then
      call('SREM', load(lane), id)
      local weight = tonumber(string.match(name, '%d+$'))
      if lone(lane) and lone(lane).id == id then
        set_lone(lane, false)
      elseif group ~= '' then
        shares().occupy({lane = lane, group = group, run = run}, -weight, -1)
      end
      if is_heavy(kind) then
        reservations(worker_of(slot)).remove(name)
        wake(lane, math.min(call('ZCARD', pool(lane, kind)), MOST_WAKES))
      end
    end
    if call('EXISTS', key) == 0 then call('ZREM', LEASES, slot) end
  end

  function commands.withdraw(id)
    local offer = find(id)
    if not offer then return end
    give_lone_a_share(offer.lane)
    unlist(offer)
    call('HDEL', OFFERS, id)
    if offer.kind == OVERLAPPING then return count_overlapping(offer.lane, -offer.steps) end
    call('SREM', load(offer.lane), id)
    count_put_off('SREM', offer)
  end

  -- Looking for the offer whose turn it is clears the shares of those that are gone.
  function commands.forget_taken(lane)
    give_lone_a_share(lane)
    next_offer(lane, function() return true end)
  end

  -- Removes the lane's messages if no offer is left for any of them.
  function commands.drop_messages(lane, messages)
    if call('EXISTS', sent(lane), pool(lane, BLOCKING), pool(lane, 'heavy')) == 0 then
      call('UNLINK', messages, prefix .. 'wakes:' .. lane)
      fully_woken[lane] = false
    end
  end

  -- Overlapping steps are only counted. They are the members 1 to N of two sets, whose sizes autoscalers read.
  local function save_overlapping(queue, change)
    local key = prefix .. 'overlapping:' .. queue
    local size = call('SCARD', key)
    local command, last = change > 0 and 'SADD' or 'SREM', math.max(size, size + change)
    local before, members = math.max(math.min(size, size + change), 0), {}
    -- As text, since Redis takes far longer to write out a number.
    for i = 1, last - before do members[i] = string.format('%d', before + i) end
    call_in_bulk(command, key, members)
    call_in_bulk(command, load(queue), members)
  end

  local function save()
    if opened_shares then opened_shares.save() end
    for _, worker in pairs(workers) do worker.save() end
    for queue, change in pairs(overlapping) do
      if change ~= 0 then save_overlapping(queue, change) end
    end
  end

  return commands, save
end
