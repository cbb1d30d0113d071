-- Gives one command a long list of arguments, since a call costs far more than an argument does.
--
-- Lua cannot unpack much more than 8,000 values, so they go in parts. A pair is never split. Returns the replies
-- of a command that gives a list, as one list.
local function call_in_bulk(command, key, arguments)
  local replies = {}
  for first = 1, #arguments, 2000 do
    local reply = redis.call(command, key, unpack(arguments, first, math.min(first + 1999, #arguments)))
    if type(reply) == 'table' then
      for i = 1, #reply do replies[first + i - 1] = reply[i] end
    end
  end
  return replies
end
