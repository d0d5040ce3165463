-- Makes wrk post the body that follows `--`, and count the replies that do not hold the text after that.
local threads, expected = {}, nil

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.method, wrk.body, expected, wrong = "POST", args[1], args[2], 0
end

function response(status, _, body)
  if status ~= 200 or not body:find(expected, 1, true) then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("wrong")
  end
  print(string.format("counted %d %d %d %d", summary.requests, failed, summary.duration, latency:percentile(99)))
end
