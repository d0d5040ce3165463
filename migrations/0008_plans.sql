-- A connection plans a statement once, for whichever tenant sends it first. A plan that reads all of a tenant's rows
-- costs no more than the right one while the planner believes that there is one such row, so it must not believe that.

-- It cannot see a subquery's value, and plans for a tenant of the average size.
DO $$
DECLARE
    policy record;
BEGIN
    FOR policy IN SELECT tablename, qual FROM pg_policies WHERE schemaname = current_schema() AND policyname = 'tenant'
        AND roles = '{toolway_tenant}'
    LOOP
        EXECUTE format('ALTER POLICY tenant ON %I USING (%s)', policy.tablename, replace(policy.qual,
            'is_own_tenant(tenant_id)', $is$tenant_id = (SELECT current_setting('toolway.tenant', true))$is$));
    END LOOP;
END $$;
DROP FUNCTION is_own_tenant;

-- A new table has no statistics at all. In those that grow fast, only the primary key is found by the tenant alone.
DROP INDEX runs_tenant_id_conversation_idx, runs_tenant_id_finished_at_idx, calls_tenant_id_server_id_idx,
    calls_tenant_id_tool_id_idx, actions_tenant_id_call_id_idx;
CREATE INDEX ON runs (conversation, tenant_id);
CREATE INDEX ON runs (tenant_id, finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX ON calls (server, tenant_id, id);
CREATE INDEX ON calls (tool, tenant_id, id);
CREATE INDEX ON actions (call_id, tenant_id);
