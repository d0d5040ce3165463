-- Which nodes there are, and which of them holds each session.

CREATE TABLE nodes (
    id             text PRIMARY KEY,
    url            text, -- of its internal port; a node without one keeps to its own sessions
    takes_requests boolean NOT NULL,
    takes_work     boolean NOT NULL,
    is_draining    boolean NOT NULL,
    alive_until    timestamptz NOT NULL
);
GRANT SELECT, INSERT, UPDATE, DELETE ON nodes TO toolway_system;

-- A row without a node only remembers, for a day, that its callers had left state at the server.
CREATE TABLE placements (
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    key        text NOT NULL, -- a hash of server, end user and conversation
    revision   bigint NOT NULL,
    user_hash  text,
    node       text REFERENCES nodes ON DELETE SET NULL,
    session    text NOT NULL,
    has_state  boolean NOT NULL DEFAULT true, -- assumed, until its node lets go of it and says otherwise
    changed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, key, revision)
);
CREATE INDEX ON placements (session);
CREATE INDEX ON placements (node, changed_at);
-- A trigger, since the foreign key changes rows too.
CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.changed_at = now(); RETURN NEW; END $$;
CREATE TRIGGER note_change BEFORE UPDATE OF node ON placements FOR EACH ROW EXECUTE FUNCTION note_change();
ALTER TABLE placements ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY system ON placements TO toolway_system USING (true);
GRANT SELECT, INSERT, UPDATE, DELETE ON placements TO toolway_system;

-- The worker that has a waiting call's session. Others leave the call to it for as long as it takes work.
ALTER TABLE calls ADD COLUMN worker text;
GRANT SELECT (worker), UPDATE (worker) ON calls TO toolway_system;

-- For the limits on runs at once and on tokens.
CREATE INDEX ON runs (tenant_id, end_user) WHERE status IN ('queued', 'running');
CREATE INDEX ON usage (tenant_id, day) INCLUDE (end_user, input_tokens, output_tokens) WHERE model <> '';
