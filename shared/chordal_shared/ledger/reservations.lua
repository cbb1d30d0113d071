-- What the heavy steps on a worker have reserved of its CPUs and memory, in the string reserved:WORKER.
--
-- A heavy offer's kind spells its request, as in c4000m1073741824: thousandths of a CPU, and bytes. Small requests
-- would keep a large one waiting for ever, so the record also lists the kinds that the worker had no room for, each
-- with the time at which another was first let in ahead of it. After GRACE, no other is let in.
local function open_reservations(prefix, now, shares, worker)
  local GRACE, KEPT_FOR = 1000, 600
  local key = prefix .. 'reserved:' .. worker
  local before = redis.call('GET', key)
  local held, wanted = unpack(before and cjson.decode(before) or {{}, {}})
  local reservations, is_changed = {}, false

  local function request_of(kind)
    local cpus, memory = string.match(kind, '^c(%d+)m(%d+)$')
    return tonumber(cpus), tonumber(memory)
  end

  -- The lane and kind that have been passed over for too long, unless they have a lower priority than `lane`.
  local function overdue(lane)
    local longest
    for name, since in pairs(wanted) do
      local its_lane, kind = string.match(name, '^(.*) (.*)$')
      if not shares.kinds(its_lane)[kind] then
        wanted[name], is_changed = nil, true
      elseif since > 0 and now - since >= GRACE and string.sub(its_lane, -1) <= string.sub(lane, -1) then
        if not longest or since < wanted[longest] or (since == wanted[longest] and name < longest) then
          longest = name
        end
      end
    end
    return longest
  end

  -- Whether a worker with this many CPUs and bytes in all may start an offer of that lane and kind now.
  function reservations.admit(lane, kind, cpus, memory)
    local name, more_cpus, more_memory = lane .. ' ' .. kind, request_of(kind)
    if more_cpus > cpus or more_memory > memory then return false end
    for _, taken in pairs(held) do
      local its_cpus, its_memory = request_of(taken)
      cpus, memory = cpus - its_cpus, memory - its_memory
    end
    if more_cpus <= cpus and more_memory <= memory then return (overdue(lane) or name) == name end
    if not wanted[name] then wanted[name], is_changed = 0, true end
    return false
  end

  function reservations.add(assignment, lane, kind)
    held[assignment], wanted[lane .. ' ' .. kind], is_changed = kind, nil, true
    for name, since in pairs(wanted) do
      if since == 0 then wanted[name] = now end
    end
  end

  function reservations.remove(assignment)
    held[assignment], is_changed = nil, true
  end

  function reservations.save()
    if not is_changed then return end
    if next(held) then
      redis.call('SET', key, cjson.encode({held, wanted}))
    elseif next(wanted) then
      redis.call('SET', key, cjson.encode({held, wanted}), 'EX', KEPT_FOR)
    else
      redis.call('DEL', key)
    end
  end

  return reservations
end
