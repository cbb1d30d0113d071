-- Whose turn it is: the order in which a queue lane's waiting offers are to be taken.
--
-- A lane's *shares* are a tree: the lane, its groups, and each group's runs. A share exists while offers wait in
-- it or slots work for it. Among siblings, the one that holds the fewest slots comes first, and of those that hold
-- as many, the one that has used the least slot time. A newcomer's time starts at its parent's `floor`, which keeps
-- pace with its siblings, so being away earns nothing.
--
-- Not every slot can take every kind of offer, so each kind has sorted sets of its own:
--
--   shares, shares:LANE, shares:LANE:GROUP    hashes: the record of each lane, of each group, of each run
--   turns:KIND:LANE, turns:KIND:LANE:GROUP    zsets: the groups, and the runs, with such offers, in order
--   waiting:KIND:LANE:RUN                     zset: the run's offers, each as ID#STEPS
--
-- Records are read once for a whole call of the script, and written by `save`. SLOT is what a whole slot weighs.
local function open_shares(prefix, now, SLOT)
  local call = redis.call
  local SLOT_AS_TIME = 600000 -- In the order, holding a slot counts as this many milliseconds of use.
  local root = {hash = prefix .. 'shares', children = {}, floor = 0, members = 0}
  local changed, unranked = {{}, {}, {}}, {}
  local shares = {}

  local function score(share)
    return share.used + share.held * (SLOT_AS_TIME / SLOT)
  end

  local function adopt(parent, name, text)
    local path = parent.path and parent.path .. ':' .. name or name
    local share = {
      parent = parent, name = name, path = path, depth = (parent.depth or 0) + 1, children = {}, ranked = {},
      held = 0, used = 0, at = now, floor = 0, members = 0, waiting = 0, running = 0, kinds = {}, is_stored = false
    }
    if share.depth < 3 then share.hash = prefix .. 'shares:' .. path end
    if text then
      share.held, share.used, share.at, share.floor, share.members, share.waiting, share.running, share.kinds =
        unpack(cjson.decode(text))
      share.is_stored, share.is_counted = true, true
      for kind in pairs(share.kinds) do share.ranked[kind] = score(share) end
    end
    parent.children[name] = share
    return share
  end

  local function child(parent, name)
    local is_stored = parent == root or parent.is_stored
    return parent.children[name] or adopt(parent, name, is_stored and call('HGET', parent.hash, name))
  end

  local function turns(parent, kind)
    return prefix .. 'turns:' .. kind .. ':' .. parent.path
  end

  local function offers_of(lane, run, kind)
    return prefix .. 'waiting:' .. kind .. ':' .. lane .. ':' .. run
  end

  -- Brings the share's use up to date, before a change.
  local function touch(share)
    local parent = share.parent
    if not share.is_changed then
      share.is_changed = true
      table.insert(changed[share.depth], share)
      if not share.is_counted then
        parent.members, parent.floor = parent.members + 1, parent.floor + 0.001 -- So that the earlier is first.
        share.used = parent.floor
      elseif share.held > 0 and now > share.at and parent ~= root then
        local spent = share.held * (now - share.at) / SLOT
        parent.floor = parent.floor + spent / math.max(parent.members, 1)
        share.used = math.min(share.used + spent, parent.floor + SLOT_AS_TIME / 2)
      end
      share.at = now
    end
    if share.depth > 1 and not share.is_unranked then
      share.is_unranked = true
      table.insert(unranked, share)
    end
  end

  local function open(lane_name, group_name, run_name)
    local lane = child(root, lane_name)
    local group = child(lane, group_name)
    local run = child(group, run_name)
    touch(lane)
    touch(group)
    touch(run)
    return run, group, lane
  end

  local function rank()
    for _, share in ipairs(unranked) do
      local place = score(share)
      for kind in pairs(share.kinds) do
        if share.ranked[kind] ~= place then
          share.ranked[kind] = place
          call('ZADD', turns(share.parent, kind), place, share.name)
        end
      end
      share.is_unranked = false
    end
    unranked = {}
  end

  -- `kinds` counts a run's offers of each kind, and the children that have some of a group or a lane.
  local function count(share, kind, change)
    local before = share.kinds[kind] or 0
    local after = before + change
    if share.depth > 1 and before == 0 and not next(share.kinds) then
      share.used = math.max(share.used, share.parent.floor)
    end
    share.kinds[kind] = after > 0 and after or nil
    if share.depth > 1 and (before == 0 or after == 0) then
      if after == 0 and share.ranked[kind] then
        share.ranked[kind] = nil
        call('ZREM', turns(share.parent, kind), share.name)
      end
      count(share.parent, kind, change)
    end
  end

  local function count_waiting(offer, change)
    local run, group, lane = open(offer.lane, offer.group, offer.run)
    local steps = change * offer.steps
    run.waiting, group.waiting, lane.waiting = run.waiting + steps, group.waiting + steps, lane.waiting + steps
    count(run, offer.kind, change)
  end

  local function first_offer(run, kind)
    local group = run.parent
    local first = call('ZRANGE', offers_of(group.parent.name, run.name, kind), 0, 0, 'WITHSCORES')
    if not first[1] then return nil end
    local id, steps = string.match(first[1], '^(.*)#(%d+)$')
    return {
      lane = group.parent.name, group = group.name, run = run.name, kind = kind, id = id, steps = tonumber(steps),
      order = tonumber(first[2]), group_score = score(group), run_score = score(run)
    }
  end

  -- Puts an offer at `order` among those of its run, or moves it there.
  function shares.add(offer, order)
    local key = offers_of(offer.lane, offer.run, offer.kind)
    if call('ZADD', key, order, offer.id .. '#' .. offer.steps) == 1 then count_waiting(offer, 1) end
  end

  function shares.remove(offer)
    local key = offers_of(offer.lane, offer.run, offer.kind)
    if call('ZREM', key, offer.id .. '#' .. offer.steps) == 1 then count_waiting(offer, -1) end
  end

  -- Notes that slots have begun to work for the offer's run or, with negative numbers, have stopped.
  function shares.occupy(offer, weight, steps)
    local share = open(offer.lane, offer.group, offer.run)
    while share ~= root do
      share.held, share.running = math.max(share.held + weight, 0), math.max(share.running + steps, 0)
      if weight > 0 then share.parent.floor = math.max(share.parent.floor, share.used) end
      share = share.parent
    end
  end

  -- The kinds of offer that wait in the lane, as a table's keys.
  function shares.kinds(lane)
    return child(root, lane).kinds
  end

  -- The first offer of that kind in the run whose turn it is, in the group whose turn it is.
  function shares.first(lane_name, kind)
    rank()
    local share = child(root, lane_name)
    for _ = 1, 2 do
      local name = call('ZRANGE', turns(share, kind), 0, 0)[1]
      if not name then return nil end
      share = child(share, name)
    end
    return first_offer(share, kind)
  end

  -- An iterator over the first offer of each of the next `most` runs in the group of an offer.
  function shares.next_in_group(offer, most)
    rank()
    local group, unread, position = child(child(root, offer.lane), offer.group), {}, 0
    local names = call('ZRANGE', turns(group, offer.kind), 0, most - 1)
    for _, name in ipairs(names) do
      if not group.children[name] then table.insert(unread, name) end
    end
    if unread[1] then
      for i, text in ipairs(call('HMGET', group.hash, unpack(unread))) do adopt(group, unread[i], text) end
    end
    return function()
      position = position + 1
      return names[position] and first_offer(group.children[names[position]], offer.kind)
    end
  end

  -- Whether one offer that `first` gave comes before another.
  function shares.precedes(one, other)
    if one.group_score ~= other.group_score then return one.group_score < other.group_score end
    if one.run_score ~= other.run_score then return one.run_score < other.run_score end
    return one.order < other.order
  end

  function shares.save()
    rank()
    for depth = 3, 1, -1 do
      for _, share in ipairs(changed[depth]) do
        local parent = share.parent
        if share.held == 0 and share.members <= 0 and not next(share.kinds) then
          parent.members = parent.members - 1
          if share.is_stored then call('HDEL', parent.hash, share.name) end
        else
          call('HSET', parent.hash, share.name, cjson.encode({
            share.held, share.used, share.at, share.floor, share.members, share.waiting, share.running, share.kinds
          }))
        end
      end
    end
  end

  return shares
end
