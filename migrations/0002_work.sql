-- Runs, calls and actions.

CREATE TABLE runs (
    tenant_id        text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id               text COLLATE "C" NOT NULL,
    end_user         text NOT NULL,
    caller           text NOT NULL, -- whose rights each call is checked against
    mark             text NOT NULL, -- which of the callers with restrictions see it
    conversation     text NOT NULL,
    previous_run     text COLLATE "C",
    idempotency_key  text,
    request          text NOT NULL,
    status           text NOT NULL,
    summary          text NOT NULL, -- the journal's totals, so that a list need not read it
    wakes            integer NOT NULL DEFAULT 0, -- counts changes to its calls, so that parking misses none
    attempts         integer NOT NULL DEFAULT 0,
    lease_token      text,
    lease_until      timestamptz,
    cancel_requested boolean NOT NULL DEFAULT false,
    created_at       timestamptz NOT NULL DEFAULT now(),
    finished_at      timestamptz,
    PRIMARY KEY (tenant_id, id),
    FOREIGN KEY (tenant_id, previous_run) REFERENCES runs
);
CREATE INDEX ON runs (tenant_id, previous_run) WHERE previous_run IS NOT NULL;
CREATE INDEX ON runs (tenant_id, end_user, id) WHERE end_user <> '';
CREATE INDEX ON runs (tenant_id, conversation);
CREATE INDEX ON runs (tenant_id, finished_at);
CREATE INDEX ON runs (id) WHERE status IN ('queued', 'running');
CREATE INDEX ON runs (lease_token) WHERE lease_token IS NOT NULL;
CREATE UNIQUE INDEX ON runs (tenant_id, end_user, idempotency_key) WHERE idempotency_key IS NOT NULL;
ALTER TABLE runs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON runs TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON runs TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON runs TO toolway_tenant;
GRANT SELECT (tenant_id, id, end_user, status, attempts, lease_token, lease_until, cancel_requested, finished_at),
    UPDATE (status, attempts, lease_token, lease_until) ON runs TO toolway_system;

-- A run's journal.
CREATE TABLE run_events (
    tenant_id text NOT NULL,
    run_id    text COLLATE "C" NOT NULL,
    seq       bigint NOT NULL,
    end_user  text NOT NULL,
    type      text NOT NULL,
    data      text NOT NULL, -- what callers see
    entry     text NOT NULL, -- what the run needs to go on
    PRIMARY KEY (tenant_id, run_id, seq),
    FOREIGN KEY (tenant_id, run_id) REFERENCES runs ON DELETE CASCADE
);
ALTER TABLE run_events ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON run_events TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
GRANT SELECT, INSERT ON run_events TO toolway_tenant;

-- The call log. Only durable calls have the columns from `caller` on.
CREATE TABLE calls (
    tenant_id        text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    id               text COLLATE "C" NOT NULL,
    end_user         text NOT NULL,
    server           text NOT NULL,
    tool             text NOT NULL,
    status           text NOT NULL,
    error            text,
    created_at       timestamptz NOT NULL,
    finished_at      timestamptz,
    caller           text,
    run_id           text COLLATE "C",
    idempotency_key  text,
    server_revision  bigint,
    retry_safe       boolean NOT NULL DEFAULT false,
    arguments        text,
    result           text, -- unless it is in result_parts
    result_bytes     integer,
    session_reset    boolean NOT NULL DEFAULT false,
    attempts         integer NOT NULL DEFAULT 0,
    dispatched       boolean NOT NULL DEFAULT false,
    lease_token      text,
    lease_until      timestamptz,
    cancel_requested boolean NOT NULL DEFAULT false,
    PRIMARY KEY (tenant_id, id),
    FOREIGN KEY (tenant_id, run_id) REFERENCES runs ON DELETE CASCADE
);
CREATE INDEX ON calls (tenant_id, end_user, id) WHERE end_user <> '';
CREATE INDEX ON calls (tenant_id, run_id) WHERE run_id IS NOT NULL;
CREATE INDEX ON calls (tenant_id, finished_at);
CREATE INDEX ON calls (id) WHERE status = 'pending';
CREATE INDEX ON calls (lease_token) WHERE lease_token IS NOT NULL;
CREATE UNIQUE INDEX ON calls (tenant_id, end_user, idempotency_key) WHERE idempotency_key IS NOT NULL;
ALTER TABLE calls ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON calls TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON calls TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON calls TO toolway_tenant;
GRANT SELECT (tenant_id, id, end_user, server, status, attempts, lease_token, lease_until, cancel_requested, finished_at),
    INSERT (tenant_id, id, end_user, server, tool, status, error, created_at, finished_at),
    UPDATE (attempts, lease_token, lease_until) ON calls TO toolway_system;

-- A long result, in pieces. The driver holds two more copies of whatever it sends in one statement.
CREATE TABLE result_parts (
    tenant_id text NOT NULL,
    call_id   text COLLATE "C" NOT NULL,
    place     integer NOT NULL,
    end_user  text NOT NULL,
    part      bytea NOT NULL,
    PRIMARY KEY (tenant_id, call_id, place),
    FOREIGN KEY (tenant_id, call_id) REFERENCES calls ON DELETE CASCADE
);
ALTER TABLE result_parts ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON result_parts TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
GRANT SELECT, INSERT ON result_parts TO toolway_tenant;

CREATE TABLE actions (
    tenant_id   text NOT NULL,
    id          text COLLATE "C" NOT NULL,
    end_user    text NOT NULL,
    call_id     text COLLATE "C", -- none for a login that a run needs in order to start
    run_id      text COLLATE "C",
    server      text NOT NULL,
    kind        text NOT NULL,
    status      text NOT NULL,
    request     text,
    login_url   text,
    login_owner text,        -- whose credential it waits for
    tried_at    timestamptz, -- a credential from after this time settles it
    answer      text,
    created_at  timestamptz NOT NULL DEFAULT now(),
    expires_at  timestamptz NOT NULL,
    answered_at timestamptz,
    PRIMARY KEY (tenant_id, id),
    FOREIGN KEY (tenant_id, call_id) REFERENCES calls ON DELETE CASCADE,
    FOREIGN KEY (tenant_id, run_id) REFERENCES runs ON DELETE CASCADE,
    CHECK (call_id IS NOT NULL OR run_id IS NOT NULL)
);
CREATE INDEX ON actions (tenant_id, call_id);
CREATE INDEX ON actions (tenant_id, run_id) WHERE run_id IS NOT NULL;
CREATE INDEX ON actions (tenant_id) WHERE status = 'pending' AND login_owner IS NOT NULL;
CREATE INDEX ON actions (expires_at) WHERE status = 'pending';
ALTER TABLE actions ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON actions TO toolway_tenant USING (is_own_tenant(tenant_id) AND is_own_user(end_user));
CREATE POLICY system ON actions FOR SELECT TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE ON actions TO toolway_tenant;
GRANT SELECT (tenant_id, id, status, expires_at, server, login_owner, tried_at) ON actions TO toolway_system;
