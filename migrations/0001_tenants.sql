-- Roles, tenants and what a tenant configures.
--
-- Every transaction takes one of two roles, neither of which can bypass row-level security:
--   toolway_tenant sees the rows of the tenant, and of the end user if there is one, that the transaction has set.
--   toolway_system works across tenants, on only the columns that its few jobs need.
-- Payloads are text, never jsonb, which refuses \u0000 and reorders keys.

DO $$
DECLARE
    role_name text;
BEGIN
    FOREACH role_name IN ARRAY ARRAY['toolway_tenant', 'toolway_system'] LOOP
        -- Roles belong to the cluster, so another database's migration may be making them right now.
        BEGIN
            IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role_name) THEN
                EXECUTE format('CREATE ROLE %I NOLOGIN', role_name);
            END IF;
        EXCEPTION WHEN duplicate_object OR unique_violation THEN NULL;
        END;
        IF NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN
            BEGIN
                EXECUTE format('GRANT %I TO %I', role_name, current_user);
            EXCEPTION WHEN unique_violation THEN NULL;
            WHEN insufficient_privilege THEN
                IF NOT pg_has_role(role_name, 'MEMBER') THEN RAISE; END IF;
            END;
        END IF;
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', current_schema(), role_name);
    END LOOP;
END $$;

CREATE FUNCTION is_own_tenant(tenant_id text) RETURNS boolean LANGUAGE sql STABLE
    RETURN tenant_id = current_setting('toolway.tenant', true);

-- The empty string stands for "no end user": such a caller sees all of its tenant's rows.
CREATE FUNCTION is_own_user(end_user text) RETURNS boolean LANGUAGE sql STABLE
    RETURN current_setting('toolway.end_user', true) IN ('', end_user);

-- The row with the id 'shared' is no customer's. It owns what the operator defines for all of them.
CREATE TABLE tenants (
    tenant_id      text PRIMARY KEY,
    name           text COLLATE "C" NOT NULL UNIQUE,
    settings       text NOT NULL,
    retention_days integer NOT NULL, -- from the settings, for the clean-up
    issuer         text,             -- from the settings, to find the tenant of a JWT
    audience       text,
    data_key       bytea NOT NULL,   -- sealed under the master key
    master_key_id  text NOT NULL,
    created_at     timestamptz NOT NULL DEFAULT now(),
    updated_at     timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_tenant_per_audience UNIQUE (issuer, audience)
);
ALTER TABLE tenants ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON tenants TO toolway_tenant USING (is_own_tenant(tenant_id));
CREATE POLICY system ON tenants TO toolway_system USING (true);
GRANT SELECT ON tenants TO toolway_tenant;
GRANT SELECT, INSERT, UPDATE, DELETE ON tenants TO toolway_system;

CREATE TABLE keys (
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id         text COLLATE "C" NOT NULL,
    end_user   text NOT NULL,
    hash       text NOT NULL UNIQUE, -- SHA-256 of the secret
    name       text,
    rights     text NOT NULL,
    expires_at timestamptz,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, id)
);
ALTER TABLE keys ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON keys TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON keys FOR SELECT TO toolway_system USING (true);
GRANT SELECT, INSERT, DELETE ON keys TO toolway_tenant;
GRANT SELECT (tenant_id, id, end_user, hash, rights, expires_at) ON keys TO toolway_system;

-- Servers and providers. A sequence numbers the revisions, so one that is deleted and made again never repeats one.
CREATE SEQUENCE revisions;
CREATE TABLE definitions (
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    kind       text NOT NULL,
    name       text COLLATE "C" NOT NULL,
    revision   bigint NOT NULL DEFAULT nextval('revisions'),
    binding    text NOT NULL UNIQUE, -- what credentials belong to; it is replaced when they must not be sent any more
    settings   bytea NOT NULL, -- sealed whole, under the tenant's key
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, kind, name)
);
ALTER TABLE definitions ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON definitions TO toolway_tenant USING (is_own_tenant(tenant_id));
GRANT SELECT, INSERT, UPDATE, DELETE ON definitions TO toolway_tenant;
GRANT USAGE ON SEQUENCE revisions TO toolway_tenant;

-- What other nodes must drop from their caches.
CREATE TABLE changes (
    xid        xid8 NOT NULL DEFAULT pg_current_xact_id(),
    node       text NOT NULL,
    change     text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON changes (xid);
GRANT INSERT ON changes TO toolway_tenant;
GRANT SELECT, INSERT, DELETE ON changes TO toolway_system;
