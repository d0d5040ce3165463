-- Plain calls move from `calls` to a log of their own. `calls` keeps the durable ones.
--
-- A call's id begins with its time, so partitions by ranges of ids are partitions by time.
CREATE TABLE call_log (
    tenant_id   text NOT NULL,
    id          text COLLATE "C" NOT NULL,
    end_user    text NOT NULL,
    server      text NOT NULL,
    tool        text NOT NULL,
    status      text NOT NULL,
    created_at  timestamptz NOT NULL,
    finished_at timestamptz NOT NULL,
    request_id  text,
    key_id      text,
    trace_id    text,
    error       bytea,
    arguments   bytea, -- this and the result are kept only if the tenant's `log_payloads` says so
    result      bytea,
    CONSTRAINT final_status CHECK (status IN ('succeeded', 'failed', 'denied', 'cancelled', 'outcome_unknown'))
) PARTITION BY RANGE (id);
ALTER TABLE call_log ALTER COLUMN arguments SET STORAGE EXTERNAL, ALTER COLUMN result SET STORAGE EXTERNAL;

-- Partitions are reached only through `call_log`. They have no policy, so no role can read or write one directly.
CREATE TABLE call_log_default PARTITION OF call_log DEFAULT;
ALTER TABLE call_log_default ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;

-- Only a table's owner can add and drop partitions, and nodes need not be the owner. So these two functions run with the
-- owner's rights. They give up rather than wait for a lock, because every query of the log would wait behind them.
--
-- The partition holds the calls from `first_day`, or from any time if that is null, until before `end_day`, in UTC.
CREATE FUNCTION add_call_log_partition(first_day date, end_day date) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET lock_timeout = '100ms' AS $$
DECLARE
    partition_name text := 'call_log_until_' || to_char(end_day, 'YYYYMMDD');
    other record;
BEGIN
    IF current_setting('role') <> 'toolway_system' AND NOT pg_has_role(session_user, current_user, 'MEMBER') THEN
        RAISE insufficient_privilege;
    END IF;

    -- Attaching a finished table takes a weaker lock on `call_log` than making a partition in place.
    EXECUTE format('CREATE TABLE %I (LIKE call_log INCLUDING CONSTRAINTS INCLUDING STORAGE)', partition_name);
    EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', partition_name);
    -- Default privileges may have let other roles truncate it. They keep the right to read, which backups need.
    FOR other IN SELECT granted.* FROM pg_class, aclexplode(relacl) AS granted
        WHERE pg_class.oid = partition_name::regclass AND grantee <> relowner AND privilege_type <> 'SELECT'
    LOOP
        EXECUTE format('REVOKE %s ON %I FROM %s', other.privilege_type, partition_name,
            CASE other.grantee WHEN 0 THEN 'PUBLIC' ELSE other.grantee::regrole::text END);
    END LOOP;
    EXECUTE format('ALTER TABLE call_log ATTACH PARTITION %I FOR VALUES FROM (%s) TO (%L)', partition_name,
        coalesce(quote_literal(first_call_id(first_day::timestamp AT TIME ZONE 'UTC')), 'MINVALUE'),
        first_call_id(end_day::timestamp AT TIME ZONE 'UTC'));
    RETURN true;
EXCEPTION
    -- A lock is held, another worker has added a partition for these days, or the default partition has calls from them.
    WHEN lock_not_available OR duplicate_table OR unique_violation OR invalid_object_definition OR check_violation THEN
        RETURN false;
END $$;

CREATE FUNCTION drop_call_log_partition(end_day date) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET lock_timeout = '100ms' AS $$
BEGIN
    IF current_setting('role') <> 'toolway_system' OR end_day > (now() AT TIME ZONE 'UTC')::date THEN
        RAISE insufficient_privilege;
    END IF;

    EXECUTE format('DROP TABLE %I', 'call_log_until_' || to_char(end_day, 'YYYYMMDD'));
    RETURN true;
EXCEPTION
    WHEN lock_not_available OR undefined_table THEN
        RETURN false;
END $$;

DO $$
DECLARE
    today date := (now() AT TIME ZONE 'UTC')::date;
BEGIN
    -- With `pg_temp` last, a caller's temporary table cannot stand in for one of ours.
    EXECUTE format('ALTER FUNCTION add_call_log_partition SET search_path = %I, pg_temp', current_schema());
    EXECUTE format('ALTER FUNCTION drop_call_log_partition SET search_path = %I, pg_temp', current_schema());

    IF NOT (add_call_log_partition(NULL, today + 1) AND add_call_log_partition(today + 1, today + 2)) THEN
        RAISE 'the first partitions of the call log could not be made';
    END IF;
END $$;
REVOKE ALL ON FUNCTION add_call_log_partition, drop_call_log_partition FROM PUBLIC;
GRANT EXECUTE ON FUNCTION add_call_log_partition, drop_call_log_partition TO toolway_system;

-- Forced row-level security would hide every row from the statements below, so it is lifted until the end of this file.
ALTER TABLE tenants NO FORCE ROW LEVEL SECURITY;
ALTER TABLE runs NO FORCE ROW LEVEL SECURITY;
ALTER TABLE calls NO FORCE ROW LEVEL SECURITY;
ALTER TABLE actions NO FORCE ROW LEVEL SECURITY;
ALTER TABLE result_parts NO FORCE ROW LEVEL SECURITY;

-- Only durable calls have a caller.
INSERT INTO call_log
SELECT tenant_id, id, end_user, server, tool, status, created_at, finished_at, request_id, key_id, trace_id,
       error, arguments, result
FROM calls WHERE caller IS NULL AND finished_at IS NOT NULL;

-- Most rows were plain calls. Emptying the table and putting the others back is quicker than deleting those, and leaves
-- no dead rows behind. The copy is not a temporary table, since the owner may lack the right to make one.
CREATE UNLOGGED TABLE toolway_durable_calls AS SELECT * FROM calls WHERE caller IS NOT NULL OR finished_at IS NULL;
ALTER TABLE actions DROP CONSTRAINT actions_tenant_id_call_id_fkey;
ALTER TABLE result_parts DROP CONSTRAINT result_parts_tenant_id_call_id_fkey;
TRUNCATE calls;
INSERT INTO calls SELECT * FROM toolway_durable_calls;
DROP TABLE toolway_durable_calls;
ALTER TABLE actions ADD FOREIGN KEY (tenant_id, call_id) REFERENCES calls ON DELETE CASCADE;
ALTER TABLE result_parts ADD FOREIGN KEY (tenant_id, call_id) REFERENCES calls ON DELETE CASCADE;

-- Each filter of a list has an index that ends in the id, so that a page is read in order and no further.
ALTER TABLE call_log ADD PRIMARY KEY (tenant_id, id), ADD FOREIGN KEY (tenant_id) REFERENCES tenants ON DELETE CASCADE;
CREATE INDEX ON call_log (tenant_id, end_user, id) WHERE end_user <> '';
CREATE INDEX ON call_log (server, tenant_id, id);
CREATE INDEX ON call_log (tool, tenant_id, id);
CREATE INDEX ON call_log (tenant_id, status, id) WHERE status <> 'succeeded';

ALTER TABLE tenants FORCE ROW LEVEL SECURITY;
ALTER TABLE runs FORCE ROW LEVEL SECURITY;
ALTER TABLE calls FORCE ROW LEVEL SECURITY;
ALTER TABLE actions FORCE ROW LEVEL SECURITY;
ALTER TABLE result_parts FORCE ROW LEVEL SECURITY;

ALTER TABLE call_log ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON call_log TO toolway_tenant
    USING (tenant_id = (SELECT current_setting('toolway.tenant', true)) AND is_own_user(end_user));
CREATE POLICY system ON call_log TO toolway_system USING (true);
-- A logged call never changes. The one exception is an error's text from release 0.1.0, which is sealed once.
GRANT SELECT, UPDATE (error), DELETE ON call_log TO toolway_tenant;
GRANT SELECT (tenant_id, id, end_user, server, status, finished_at), INSERT ON call_log TO toolway_system;
REVOKE INSERT ON calls FROM toolway_system;
