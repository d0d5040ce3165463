-- The descriptions of OpenAPI services. They are too large for `definitions`, which every edit and snapshot reads whole.

CREATE TABLE descriptions (
    tenant_id text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    server    text COLLATE "C" NOT NULL,
    source    text NOT NULL, -- the digest of an inline description, or a keyed hash of the URL that it came from
    binding   text REFERENCES definitions (binding) ON DELETE CASCADE, -- set only for the copy of a fetched description
    content   bytea NOT NULL, -- compressed, then sealed under the tenant's key
    location  bytea, -- the URL that has answered, sealed
    stored_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, server)
);
ALTER TABLE descriptions ALTER content SET STORAGE EXTERNAL;
CREATE INDEX ON descriptions (binding);
ALTER TABLE descriptions ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON descriptions TO toolway_tenant
    USING (tenant_id = (SELECT current_setting('toolway.tenant', true)));
GRANT SELECT, INSERT, UPDATE, DELETE ON descriptions TO toolway_tenant;

-- For a call to an OpenAPI service: a digest of the request that its tool stood for when the call was admitted.
ALTER TABLE calls ADD COLUMN operation_digest text;
