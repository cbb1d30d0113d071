-- Which of these commands, each with its arguments, the user may not run or the server does not have.
local denied = {}
for position, command in ipairs(cjson.decode(ARGV[1])) do
  local known, allowed = pcall(redis.acl_check_cmd, unpack(command))
  if not (known and allowed) then table.insert(denied, position - 1) end
end
return denied
