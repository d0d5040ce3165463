-- What goes to a server on someone's behalf, and what a tenant has accepted from one.
--
-- A binding is a tenant's own server or a shared one. An empty end_user means the tenant itself.

CREATE TABLE credentials (
    tenant_id     text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    binding       text NOT NULL REFERENCES definitions (binding) ON DELETE CASCADE,
    end_user      text NOT NULL,
    id            text COLLATE "C" NOT NULL, -- new whenever someone connects; a refresh keeps it
    server        text NOT NULL,
    secret        bytea NOT NULL,
    failure       text,
    scopes        text[] NOT NULL,
    wanted_scopes text[] NOT NULL DEFAULT '{}', -- what the server has asked for since, for the next login
    expires_at    timestamptz,
    refreshable   boolean NOT NULL,
    lease_until   timestamptz, -- while a node is refreshing it
    connected_at  timestamptz NOT NULL DEFAULT now(),
    updated_at    timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (binding, tenant_id, end_user)
);
CREATE INDEX ON credentials (tenant_id, id);
CREATE INDEX ON credentials (tenant_id, end_user, server);
ALTER TABLE credentials ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON credentials TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON credentials FOR SELECT TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON credentials TO toolway_tenant;
GRANT SELECT (tenant_id, end_user, server, connected_at) ON credentials TO toolway_system;

-- An OAuth login: first it waits for the browser, by state_hash, and then for its completion, by code_hash.
CREATE TABLE logins (
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id         text COLLATE "C" NOT NULL,
    end_user   text NOT NULL,
    binding    text NOT NULL REFERENCES definitions (binding) ON DELETE CASCADE,
    state_hash text UNIQUE,
    code_hash  text UNIQUE,
    secret     bytea NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (tenant_id, id)
);
CREATE INDEX ON logins (binding, tenant_id, end_user);
ALTER TABLE logins ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON logins TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON logins TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON logins TO toolway_tenant;
GRANT SELECT (tenant_id, id, state_hash, expires_at), DELETE ON logins TO toolway_system;

-- The authorization server that knows a server's client. It belongs to whoever defined the server.
CREATE TABLE oauth_clients (
    tenant_id    text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    binding      text PRIMARY KEY REFERENCES definitions (binding) ON DELETE CASCADE,
    issuer       text NOT NULL,
    registration bytea, -- sealed; none where the client is in the server's settings
    created_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON oauth_clients (tenant_id);
ALTER TABLE oauth_clients ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON oauth_clients TO toolway_tenant USING (is_own_tenant(tenant_id));
GRANT SELECT, INSERT, UPDATE, DELETE ON oauth_clients TO toolway_tenant;

-- A pin goes by the server's name, so it outlasts any edit.
CREATE TABLE pins (
    tenant_id   text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    server      text NOT NULL,
    digests     text NOT NULL, -- by tool; calls need only these
    definitions text NOT NULL,
    pinned_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, server)
);
ALTER TABLE pins ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON pins TO toolway_tenant USING (is_own_tenant(tenant_id));
GRANT SELECT, INSERT, UPDATE, DELETE ON pins TO toolway_tenant;

-- The tools that a server last listed under one credential, so that a change is announced once and not by each session.
CREATE TABLE seen_tools (
    tenant_id text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    binding   text NOT NULL REFERENCES definitions (binding) ON DELETE CASCADE,
    end_user  text NOT NULL,
    digest    text NOT NULL,
    PRIMARY KEY (binding, tenant_id, end_user)
);
CREATE INDEX ON seen_tools (tenant_id, end_user);
ALTER TABLE seen_tools ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON seen_tools TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
GRANT SELECT, INSERT, UPDATE, DELETE ON seen_tools TO toolway_tenant;
