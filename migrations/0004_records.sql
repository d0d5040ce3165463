-- Webhooks, the audit log and usage.

CREATE TABLE webhooks (
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id         text COLLATE "C" NOT NULL,
    events     text[] NOT NULL,
    secret     bytea NOT NULL, -- its URL and signing key, sealed
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, id)
);
ALTER TABLE webhooks ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON webhooks TO toolway_tenant USING (is_own_tenant(tenant_id));
-- A tenant's transaction queues deliveries for the operator's webhooks too. It has no key that opens them.
CREATE POLICY shared ON webhooks FOR SELECT TO toolway_tenant USING (tenant_id = 'shared');
GRANT SELECT, INSERT, DELETE ON webhooks TO toolway_tenant;

-- The outbox. It has no foreign key to webhooks, since deleting one must not fail the commit of a run.
CREATE TABLE deliveries (
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id         text COLLATE "C" NOT NULL,
    end_user   text NOT NULL,
    webhook_id text NOT NULL,
    is_shared  boolean NOT NULL,
    payload    text NOT NULL,
    attempts   integer NOT NULL DEFAULT 0,
    due_at     timestamptz DEFAULT now(), -- none once it has been given up
    last_error text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, id)
);
CREATE INDEX ON deliveries (due_at);
CREATE INDEX ON deliveries (webhook_id, id);
ALTER TABLE deliveries ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON deliveries TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON deliveries TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON deliveries TO toolway_tenant;
GRANT SELECT (tenant_id, id, webhook_id, is_shared, attempts, due_at, last_error, created_at),
    UPDATE (attempts, due_at), DELETE ON deliveries TO toolway_system;

CREATE TABLE audit (
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id         text COLLATE "C" PRIMARY KEY,
    end_user   text NOT NULL,
    actor      text NOT NULL,
    action     text NOT NULL,
    target     text NOT NULL,
    fields     text[] NOT NULL, -- their names, and never their values
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON audit (tenant_id, id);
CREATE INDEX ON audit (tenant_id, end_user) WHERE end_user <> '';
CREATE INDEX ON audit (created_at);
ALTER TABLE audit ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON audit TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON audit TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE (end_user) ON audit TO toolway_tenant;
GRANT SELECT, INSERT, DELETE ON audit TO toolway_system;

-- Work only appends here, so no commit waits for another's. The clean-up folds those rows into one total a day.
CREATE TABLE usage (
    tenant_id           text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    day                 date NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')::date,
    end_user            text NOT NULL,
    server              text NOT NULL DEFAULT '',
    model               text NOT NULL DEFAULT '',
    calls               bigint NOT NULL DEFAULT 0,
    failed_calls        bigint NOT NULL DEFAULT 0,
    input_tokens        bigint NOT NULL DEFAULT 0,
    output_tokens       bigint NOT NULL DEFAULT 0,
    cached_input_tokens bigint NOT NULL DEFAULT 0,
    is_total            boolean NOT NULL DEFAULT false
);
CREATE UNIQUE INDEX ON usage (tenant_id, day, end_user, server, model) WHERE is_total;
CREATE INDEX ON usage (tenant_id, day);
CREATE INDEX ON usage (is_total, day);
ALTER TABLE usage ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON usage TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON usage TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE (end_user, is_total) ON usage TO toolway_tenant;
GRANT SELECT, INSERT, UPDATE, DELETE ON usage TO toolway_system;
