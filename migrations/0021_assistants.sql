-- The caller's own functions, compaction, costs, agents and lists of conversations. Agents are rows of `definitions`.

ALTER TABLE actions DROP CONSTRAINT action_kind,
    ADD CONSTRAINT action_kind CHECK (kind IN ('approval', 'input', 'authorization', 'tool'));

ALTER TABLE runs
    -- Its `transcript` holds all that later prompts need, so the runs before it are not read.
    ADD COLUMN is_checkpoint  boolean NOT NULL DEFAULT false,
    ADD COLUMN title          bytea, -- only a conversation's first run has one
    ADD COLUMN agent          text,
    -- What a repeated idempotency key is compared with. `request` also has what the run has inherited.
    ADD COLUMN request_digest text;

DROP INDEX runs_conversation_tenant_id_idx;
CREATE INDEX ON runs (conversation, tenant_id, created_at);

ALTER TABLE usage
    ADD COLUMN cache_write_tokens bigint NOT NULL DEFAULT 0,
    ADD COLUMN cost_nano_usd      numeric; -- NULL for calls, and for a model without a price

-- The `limit.reached` webhooks that have been queued this month, so that none is queued twice.
CREATE TABLE limit_notices (
    tenant_id text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    month     date NOT NULL,
    user_hash text NOT NULL, -- empty for the tenant's own limit
    name      text NOT NULL,
    max       numeric NOT NULL,
    percent   smallint NOT NULL,
    PRIMARY KEY (tenant_id, month, user_hash, name, max, percent)
);
ALTER TABLE limit_notices ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON limit_notices TO toolway_tenant
    USING (tenant_id = (SELECT current_setting('toolway.tenant', true)));
GRANT SELECT, INSERT, DELETE ON limit_notices TO toolway_tenant;
