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
