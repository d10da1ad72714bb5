-- For wrk. Arguments: a name for this run, the share of duplicates, bytes of padding, key choice.
local name, duplicates, padding, zipf, made

function init(args)
  name, duplicates, zipf, made = args[1], tonumber(args[2]), args[4] == "zipf", 0
  padding = string.rep("lorem ", tonumber(args[3]) / 6)
  math.randomseed(tonumber(name:match("%d+")))
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
end

function request()
  local number
  if made == 0 or math.random() >= duplicates then
    made = made + 1
    number = made
  elseif zipf then
    number = math.floor((made + 1) ^ math.random())
  else
    number = math.random(made)
  end
  return wrk.format(nil, nil, nil, '{"model":"sim-chat","temperature":0,"messages":[{"role":"user",'
    .. '"content":"' .. name .. ' ' .. number .. ' ' .. padding .. '."}]}')
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"count":%d,"seconds":%f,"errors":%d,"p50":%f,"p99":%f}',
    summary.requests, summary.duration / 1e6,
    errors.status + errors.timeout + errors.read + errors.write,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
