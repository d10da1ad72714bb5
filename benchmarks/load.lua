-- For wrk. Arguments: a name for this run, the share of duplicates, bytes of padding, key choice,
-- the start of the body, and a file of text to pad with.
local name, duplicates, size, zipf, opening, corpus, start, padding, made

function init(args)
  name, duplicates, size, zipf = args[1], tonumber(args[2]), tonumber(args[3]), args[4] == "zipf"
  opening, padding, made = args[5], string.rep("lorem ", size / 6), 0
  math.randomseed(tonumber(name:match("%d+")))
  if args[6] ~= "" then
    corpus = assert(io.open(args[6])):read("*a")
    start = math.random(#corpus)
  end
  wrk.method = "POST"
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
  if corpus then
    local at = (start + number * size) % (#corpus - size)
    padding = corpus:sub(at + 1, at + size)
  end
  return wrk.format(nil, nil, nil, opening .. '"messages":[{"role":"user",'
    .. '"content":"' .. name .. ' ' .. number .. ' ' .. padding .. '."}]}')
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"count":%d,"seconds":%f,"errors":%d,"p50":%f,"p99":%f}',
    summary.requests, summary.duration / 1e6,
    errors.status + errors.timeout + errors.read + errors.write,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
