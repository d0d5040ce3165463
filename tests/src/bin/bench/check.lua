-- Makes wrk post one request and check every reply. The arguments after `--` are the body, a file with the text that
-- a reply must hold, a file with a bearer token on each line, and a name for the round. In the body and the headers,
-- `{n}` becomes a number that no other request under way has, and `{once}` a text that is never used again.
local threads, requests, turn = {}, {}, 0
local expected, round, is_single_use

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  local tokens = {}
  for token in io.lines(args[3]) do
    table.insert(tokens, token)
  end
  for n = 1, math.max(#tokens, 4096) do
    wrk.headers.Authorization = "Bearer " .. tokens[n % #tokens + 1]
    requests[n] = wrk.format("POST", nil, nil, (args[1]:gsub("{n}", n)))
  end
  expected, round, wrong = io.open(args[2]):read("*a"), args[4], 0
  is_single_use = requests[1]:find("{once}", 1, true)
end

function request()
  turn = turn + 1
  local text = requests[turn % #requests + 1]
  return is_single_use and (text:gsub("{once}", round .. "-" .. turn)) or text
end

function response(status, _, body)
  if status ~= 200 or not body:find(expected, 1, true) then
    wrong = wrong + 1
    if wrong == 1 then
      print(status, body:sub(1, 500))
    end
  end
end

function done(summary)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("wrong")
  end
  print(string.format("counted %d %d %d", summary.requests, failed, summary.duration))
end
