-- Under load, a row of `call_log` also stands for the successful calls of the same quarter of a second that differ from
-- its own only in their ids and times.
ALTER TABLE call_log
    ADD COLUMN call_count    smallint NOT NULL DEFAULT 1,
    ADD COLUMN earlier_calls text; -- JSON: [id, request_id, trace_id, finished_at in microseconds] for each
-- Ids are random, so compressing them would only take time.
ALTER TABLE call_log ALTER COLUMN earlier_calls SET STORAGE EXTERNAL;
GRANT SELECT (call_count) ON call_log TO toolway_system;

-- One row for each call, for an operator's own reports. Its reader needs the right to read `call_log` too.
CREATE VIEW plain_calls WITH (security_invoker) AS
SELECT tenant_id, id, end_user, server, tool, source_server, source_tool, rules, status, request_id, key_id, trace_id,
       created_at, finished_at
FROM call_log
UNION ALL
SELECT tenant_id, call ->> 0, end_user, server, tool, source_server, source_tool, rules, status, call ->> 1, key_id,
       call ->> 2, 'epoch'::timestamptz + ('x' || substr(call ->> 0, 6, 14))::bit(56)::bigint * interval '1 microsecond',
       'epoch'::timestamptz + (call ->> 3)::bigint * interval '1 microsecond'
FROM call_log, json_array_elements(earlier_calls::json) AS call;
