-- A tenant is refused from this time on. Its rows are then deleted in batches, and this row last.
ALTER TABLE tenants ADD COLUMN deleted_at timestamptz;
CREATE INDEX ON tenants (deleted_at) WHERE deleted_at IS NOT NULL;

-- A lease is renewed in its work's own row. While that row or its table is locked, it is renewed here instead.
CREATE TABLE lease_extensions (
    lease_token text PRIMARY KEY,
    lease_until timestamptz NOT NULL
);
CREATE INDEX ON lease_extensions (lease_until);
ALTER TABLE lease_extensions ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY system ON lease_extensions TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON lease_extensions TO toolway_system;

-- What a tenant's requests last showed of a server. The row applies only while the server has this `session_revision`.
CREATE TABLE server_health (
    tenant_id        text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    server           text NOT NULL,
    session_revision bigint NOT NULL,
    status           text NOT NULL CHECK (status IN ('ok', 'failing')),
    since            timestamptz NOT NULL DEFAULT clock_timestamp(),
    error            text, -- in Toolway's own words, so it holds nothing that a server or a user wrote
    PRIMARY KEY (tenant_id, server)
);
CREATE INDEX ON server_health (session_revision, since);
ALTER TABLE server_health ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON server_health TO toolway_tenant USING (tenant_id = (SELECT current_setting('toolway.tenant', true)));
CREATE POLICY system ON server_health FOR SELECT TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON server_health TO toolway_tenant;
GRANT SELECT ON server_health TO toolway_system;
