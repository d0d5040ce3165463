-- Toolsets, rules, identity tokens, and changes to keys. Rules themselves are rows of `definitions`.

-- `server` and `tool` are what the caller has named. If that is a toolset's tool, the source is where it ran.
ALTER TABLE calls
    ADD COLUMN source_server         text,
    ADD COLUMN source_tool           text,
    ADD COLUMN toolsets              text[] NOT NULL DEFAULT '{}', -- those that lead to the source, the outermost first
    ADD COLUMN rules                 text[] NOT NULL DEFAULT '{}', -- those that have matched
    ADD COLUMN attributes            bytea,
    ADD COLUMN is_deferred           boolean NOT NULL DEFAULT false, -- it has yet to be admitted for the first time
    ADD COLUMN run_requires_approval boolean NOT NULL DEFAULT false,
    -- What a repeated idempotency key is compared with, if `arguments` alone do not tell what was requested.
    ADD COLUMN request_digest        text;

ALTER TABLE call_log
    ADD COLUMN source_server text,
    ADD COLUMN source_tool   text,
    ADD COLUMN rules         text[],
    ADD COLUMN attributes    bytea; -- kept with the arguments

CREATE INDEX ON calls (source_server, tenant_id, id) WHERE source_server IS NOT NULL;
CREATE INDEX ON calls (source_tool, tenant_id, id) WHERE source_tool IS NOT NULL;
CREATE INDEX ON call_log (source_server, tenant_id, id) WHERE source_server IS NOT NULL;
CREATE INDEX ON call_log (source_tool, tenant_id, id) WHERE source_tool IS NOT NULL;
CREATE INDEX ON calls (tenant_id, id) WHERE rules <> '{}';
CREATE INDEX ON call_log (tenant_id, id) WHERE rules IS NOT NULL;

-- For an approval that has corrected its call: the call's earlier arguments, sealed as they were there.
ALTER TABLE actions ADD COLUMN original_arguments bytea;

-- A repeated idempotency key has to come with the same attributes.
ALTER TABLE runs ADD COLUMN attributes_digest text;

ALTER TABLE keys ADD COLUMN last_used_at timestamptz;
GRANT UPDATE (name, rights, expires_at) ON keys TO toolway_tenant;
CREATE POLICY system_notes_use ON keys FOR UPDATE TO toolway_system USING (true);
GRANT SELECT (last_used_at), UPDATE (last_used_at) ON keys TO toolway_system;

-- The key that signs a tenant's identity tokens. That of the shared row signs those for shared servers.
CREATE TABLE signing_keys (
    tenant_id   text PRIMARY KEY REFERENCES tenants ON DELETE CASCADE,
    private_key bytea NOT NULL, -- PKCS #8, sealed under the tenant's key
    created_at  timestamptz NOT NULL DEFAULT now()
);
ALTER TABLE signing_keys ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON signing_keys TO toolway_tenant
    USING (tenant_id = (SELECT current_setting('toolway.tenant', true)));
GRANT SELECT, INSERT ON signing_keys TO toolway_tenant;
