-- Each filter of the call log gets an index that ends in the id, so that a page is read in order and no further.

-- A call's id begins with its `created_at` in microseconds, so the primary key also serves ranges of time.
CREATE FUNCTION first_call_id(at timestamptz) RETURNS text LANGUAGE sql STABLE STRICT
    RETURN 'call_' || lpad(to_hex(least(greatest(extract(epoch FROM at) * 1000000, 0), 72057594037927935)::bigint), 14, '0');

DROP INDEX calls_tenant_id_finished_at_idx;
CREATE INDEX ON calls (tenant_id, server, id);
CREATE INDEX ON calls (tenant_id, tool, id);
CREATE INDEX ON calls (tenant_id, status, id) WHERE status <> 'succeeded';
