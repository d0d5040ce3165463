-- Edits that lose nothing, and the revocation of OAuth tokens.

-- When a server or provider is pointed elsewhere, its row is set aside with all that hangs on its binding. A row that
-- has been deleted is set aside at '-infinity', until its credentials have been queued for revocation.
ALTER TABLE definitions
    ADD COLUMN set_aside_at timestamptz,
    ADD COLUMN session_revision bigint, -- the last revision that needed new sessions, if that is an earlier one
    DROP CONSTRAINT definitions_pkey,
    ADD PRIMARY KEY (tenant_id, binding);
CREATE UNIQUE INDEX ON definitions (tenant_id, kind, name) WHERE set_aside_at IS NULL;
CREATE INDEX ON definitions (set_aside_at) WHERE set_aside_at IS NOT NULL;
CREATE POLICY system ON definitions TO toolway_system USING (set_aside_at IS NOT NULL);
GRANT SELECT (binding, set_aside_at), DELETE ON definitions TO toolway_system;
GRANT SELECT (binding) ON credentials TO toolway_system;

-- Deleted OAuth grants that their issuer has yet to hear of. A row names no tenant or user, since it may outlast both.
CREATE TABLE revocations (
    id       text COLLATE "C" PRIMARY KEY,
    secret   bytea NOT NULL, -- sealed under the key of the shared row
    attempts integer NOT NULL DEFAULT 0,
    due_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON revocations (due_at);
ALTER TABLE revocations ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON revocations FOR INSERT TO toolway_tenant WITH CHECK (true);
CREATE POLICY system ON revocations TO toolway_system USING (true);
GRANT INSERT ON revocations TO toolway_tenant;
GRANT SELECT, UPDATE, DELETE ON revocations TO toolway_system;
