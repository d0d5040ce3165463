-- Rotating a key, and ending a user's tokens.

-- The secrets that a key had before. A row outlasts its expiry, since waiting work finds its key by this hash.
CREATE TABLE old_secrets (
    tenant_id  text NOT NULL,
    key_id     text COLLATE "C" NOT NULL,
    end_user   text NOT NULL,
    hash       text PRIMARY KEY,
    expires_at timestamptz NOT NULL,
    FOREIGN KEY (tenant_id, key_id) REFERENCES keys ON DELETE CASCADE
);
CREATE INDEX ON old_secrets (key_id, tenant_id);
CREATE INDEX ON old_secrets (expires_at);
ALTER TABLE old_secrets ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON old_secrets TO toolway_tenant
    USING (tenant_id = (SELECT current_setting('toolway.tenant', true)) AND is_own_user(end_user));
CREATE POLICY system ON old_secrets TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE (expires_at) ON old_secrets TO toolway_tenant;
GRANT SELECT, DELETE ON old_secrets TO toolway_system;
GRANT UPDATE (hash) ON keys TO toolway_tenant;

-- A user's tokens from before this time are refused. The row outlasts the user's erasure, so it has only a hash.
CREATE TABLE token_cutoffs (
    tenant_id text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    user_hash text NOT NULL,
    cutoff    timestamptz NOT NULL,
    PRIMARY KEY (user_hash, tenant_id)
);
CREATE INDEX ON token_cutoffs (tenant_id);
CREATE INDEX ON token_cutoffs (cutoff);
ALTER TABLE token_cutoffs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON token_cutoffs TO toolway_tenant
    USING (tenant_id = (SELECT current_setting('toolway.tenant', true)));
CREATE POLICY system ON token_cutoffs TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE ON token_cutoffs TO toolway_tenant;
GRANT SELECT, DELETE ON token_cutoffs TO toolway_system;
