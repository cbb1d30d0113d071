-- Exact sums. A field holds a JSON object of decimals as text, each with twelve places. An amount is a pair of
-- its whole part and its trillionths, since a Lua number cannot hold both.
local function open_sums(key, field)
  local ONE, sums = 1e12, cjson.decode(redis.call('HGET', key, field) or '{}')

  local function read(name)
    local whole, fraction = string.match(sums[name] or '0.0', '^(%d+)%.(%d+)$')
    return tonumber(whole), tonumber(fraction)
  end

  local function is_below(name, whole, fraction)
    local own_whole, own_fraction = read(name)
    return own_whole < whole or (own_whole == whole and own_fraction < fraction)
  end

  local function add(amounts)
    for _, amount in ipairs(amounts) do
      local whole, fraction = read(amount[1])
      whole, fraction = whole + amount[2], fraction + amount[3]
      sums[amount[1]] = string.format('%.0f.%012.0f', whole + math.floor(fraction / ONE), fraction % ONE)
    end
    local text = cjson.encode(sums)
    redis.call('HSET', key, field, text)
    return text
  end

  return {is_below = is_below, add = add}
end
